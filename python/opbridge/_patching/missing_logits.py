"""What a patched training step returns in place of its logits."""

from typing import Any, NoReturn

_WHY = (
    "opbridge.patch: a training step that is given labels computes its loss without the logits. To "
    "get them, leave out the labels, call model.eval(), or use opbridge.patch(model, loss=False)."
)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(_WHY)


class MissingLogits:
    """Wrappers such as DDP can pass it on, and any use of it says what to do."""

    __torch_function__ = classmethod(_refuse)
    __array__ = __bool__ = __getitem__ = __iter__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = __pow__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_WHY)

    def __repr__(self) -> str:
        return "<logits that opbridge.patch did not compute>"
