"""``opbridge.patch``, which imports transformers only when it is called."""

from torch import nn

from opbridge._patching.report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]


def patch(model: nn.Module, *, loss: bool = True) -> PatchReport:
    """Run a Hugging Face model's norms, gated activations, rotary embedding and loss as our ops.

    It changes this instance alone, and no weight or name. Each layer is first compared with its
    replacement. The report prints as a table, and says why any layer was left alone.

    A training step that is given labels then computes no logits. Pass ``loss=False`` to keep them.
    """
    _check("patch", model)
    from opbridge._patching import classes

    return classes.patch_all(model, loss)


def unpatch(model: nn.Module) -> None:
    """Undo ``patch``."""
    _check("unpatch", model)
    from opbridge._patching import classes

    for module in model.modules():
        classes.restore(module)


def _check(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"opbridge.{caller}: give a model, not a {type(model).__name__}.")
    advice = f"opbridge.{caller} is for Hugging Face models. Run: pip install 'transformers>=5'"
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(advice, name=error.name) from error
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ImportError(advice)
