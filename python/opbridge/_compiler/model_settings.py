"""A graph keeps the settings that it was compiled with, but must not train with stale ones."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from opbridge import _native
from opbridge._compiler.model_state import ModelState
from opbridge._formulas.captures import Captures, TooManyObjectsError
from opbridge._formulas.code import package_of
from opbridge._formulas.dependencies import Dependencies
from opbridge._model_watch import ABSENT, Table

_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", *_BACKWARD_HOOKS)


class ModelSettings:
    def __init__(self, model: nn.Module, state: ModelState, weights: Sequence[Tensor]) -> None:
        self._model, self._state = model, state
        #: Those of the ops whose formulas the graph holds, if there are any.
        self.formulas: Dependencies | None = None
        #: Whether each weight required grad, if the model's code may ask that.
        self.trainable: list[bool] = []
        self._tables: list[Table] = []
        self._attributes: list[Table] = []
        self._is_changed, self._refusal, self.asks_for_gradients = False, "", False
        self._needs_eval = self._hooks_differ = False
        self._hooks = self._read_hooks()
        try:
            captures = self._read()
        except TooManyObjectsError as error:
            self._refusal = str(error).partition(": ")[2]
            return
        self._digest, self.asks_for_gradients = captures.digest, captures.asks_for_gradients()
        if self.asks_for_gradients:
            self.trainable = [x.requires_grad for x in weights]
        # What the model itself assigns may differ, such as a cached length.
        names, optional = captures.names - captures.assigned, captures.optional_names()
        for attributes, old in state.attributes:
            items = [(name, ABSENT) for name in (names & optional) - old.keys()]
            items += [(name, old[name]) for name in names & old.keys() if _is_setting(name, old)]
            self._attributes += [(attributes, -1, items)] if items else []
        is_function = "forward" in vars(model) and type(model).forward is nn.Module.forward
        self._needs_eval = "training" in names and not (model.training or is_function)

    def _read(self) -> Captures:
        captures = Captures(self._model)
        own = {
            id(table)
            for each, _ in self._state.attributes
            for table in (each, each["_parameters"], each["_buffers"])
        }
        self._tables = [table for table in captures.tables if id(table[0]) not in own]
        return captures

    def _read_hooks(self) -> list[Any]:
        """PyTorch's own only look on, as its profilers do."""
        own = (each[name] for each, _ in self._state.attributes for name in _BACKWARD_HOOKS)
        shared = (getattr(nn.modules.module, f"_global{name}") for name in _GLOBAL_HOOKS)
        self._hook_tables: list[Table] = [
            (table, len(table), list(table.items())) for table in (*own, *shared)
        ]
        hooks = (hook for _, _, items in self._hook_tables for _, hook in items)
        return [hook for hook in hooks if not _is_pytorchs(getattr(hook, "hook", hook))]

    def refuse(self, reason: str) -> None:
        self._refusal = reason

    def objection_to_call(self, tensors: Sequence[Tensor], was_told_to_train: bool) -> str:
        """The weights come last among ``tensors``."""
        if was_told_to_train and self._needs_eval:
            return (
                "it was compiled in eval mode, and train() cannot put dropout or batch statistics "
                "into a graph. Call train() on the model and compile it again, or call eval()."
            )
        weights = tensors[len(tensors) - len(self.trainable) :]
        if [x.requires_grad for x in weights] != self.trainable:
            return _stale("the requires_grad of a weight, which the model may read,")
        return self.objection()

    def objection(self) -> str:
        """Why a derivative would not be that of the model as it is now, or nothing."""
        if self._refusal:
            return self._refusal
        if self.formulas is not None and not self.formulas.are_current():
            return "a formula in its graph has been redefined. Run it again, or compile it again."
        return next(map(_stale, self._changes()), "")

    def _changes(self) -> Iterator[str]:
        if not _native.are_unchanged(self._attributes):
            for attributes, _, items in self._attributes:
                for name, old in items:
                    if not _is_same(attributes.get(name, ABSENT), old):
                        yield f"the attribute {name!r}"
        if not _native.are_unchanged(self._hook_tables):
            self._hooks_differ = self._read_hooks() != self._hooks
        if self._hooks_differ:
            yield "a backward hook or a global hook"
        if not _native.are_unchanged(self._tables):
            with self._state.restored():
                self._is_changed = self._read().digest != self._digest
        if self._is_changed:
            yield "a global or an object that the model reads"


def _stale(what: str) -> str:
    return (
        f"{what} has changed since it was compiled, and its graph has the old value. Keep what "
        "changes in a buffer, or compile the model again."
    )


def _is_setting(name: str, attributes: dict[str, Any]) -> bool:
    """Each call checks the tensors, and a training mode that matters."""
    return not (isinstance(attributes[name], Tensor) or (name == "training" and attributes[name]))


def _is_same(new: Any, old: Any) -> bool:
    """Each export of a model gives its modules copies of their containers."""
    if new is old:
        return True
    (news, new_spec), (olds, old_spec) = map(pytree.tree_flatten, (new, old))
    return new_spec == old_spec and all(
        a is b or (type(a) is type(b) and type(a) in (bool, int, float, str) and a == b)
        for a, b in zip(news, olds, strict=True)
    )


def _is_pytorchs(hook: Any) -> bool:
    package = package_of(getattr(hook, "__module__", None))
    return package in ("torch", "opbridge")
