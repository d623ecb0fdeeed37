"""Between a model's own arguments and results, and the flat lists that its graph has."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from opbridge._layouts import Layout, has_layout
from opbridge._model_watch import training_error

#: An argument's leaves by their paths: None for one that the graph takes, or else the repr of the
#: constant that it was traced with.
Leaves = dict[str, str | None]


def _leaves(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {"": value}
    return {pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(value)}


def describe_argument(value: Any, variables: Iterator[bool]) -> Leaves:
    """Takes an item of ``variables`` for each leaf."""
    return {path: None if next(variables) else repr(leaf) for path, leaf in _leaves(value).items()}


def describe_sequences(value: Any) -> str:
    """Which are lists and which tuples: ``x[[0, 1]]`` is not ``x[(0, 1)]``."""
    if isinstance(value, Mapping):
        return "".join(describe_sequences(value[key]) for key in sorted(value, key=repr))
    if not isinstance(value, list | tuple):
        return ""
    return ("[{}]" if isinstance(value, list) else "({})").format(
        "".join(map(describe_sequences, value))
    )


def describe_result(spec: Any) -> Any:
    """None for a leaf. Every container becomes a dict, a list or a tuple."""
    if spec.is_leaf():
        return None
    items = [describe_result(spec.child(at)) for at in range(spec.num_children)]
    keys = spec.context
    has_keys = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
    if has_keys and isinstance(spec.type, type) and issubclass(spec.type, Mapping):
        return {"keys": keys, "items": items}
    return {"list": spec.type is list, "items": items}


def has_own_types(spec: Any) -> bool:
    """Whether ``describe_result`` loses something."""
    is_plain = spec.is_leaf() or spec.type in (tuple, list)
    is_plain = is_plain or (spec.type is dict and "keys" in describe_result(spec))
    return not is_plain or any(has_own_types(spec.child(at)) for at in range(spec.num_children))


def build_result(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    items = [build_result(item, leaves) for item in structure["items"]]
    if "keys" in structure:
        return dict(zip(structure["keys"], items, strict=True))
    return items if structure["list"] else tuple(items)


@dataclasses.dataclass(frozen=True)
class Convention:
    """Bundles store it, so its fields are part of their format."""

    parameters: dict[str, Leaves]
    #: How many of the parameters can be given by position.
    positional: int
    result: Any
    #: The result's leaves that the graph does not compute, by their positions.
    literals: dict[str, Any]
    #: The positions of the arguments that the model writes.
    writes: list[int]
    #: The weights that are in no state_dict, and the strides of those that are not contiguous.
    transient: list[str]
    strides: dict[str, Sequence[int]]
    #: Whether the order of a dict's items matters, and the ``**kwargs`` whose order does.
    is_ordered: bool = True
    keywords: Sequence[str] = ()
    #: The arguments whose layout decides what the model computes, by their positions.
    layouts: Sequence[tuple[int, Layout]] = ()
    #: Whether the model would compute something else in eval mode.
    trains: bool = False
    #: The writes that the model hides from autograd.
    untracked: Sequence[int] = ()
    #: The names of the constant arguments, each with what ``describe_sequences`` gave.
    sequences: Sequence[tuple[str, str]] = ()

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> "Convention":
        return Convention(**json.loads(text))

    def input_names(self) -> list[str]:
        leaves = self.parameters.items()
        return [name + path for name, paths in leaves for path, fixed in paths.items() if not fixed]

    @functools.cached_property
    def _plain_count(self) -> int | None:
        """How many arguments there are, if all are tensors and can be given by position."""
        is_plain = all(leaves == {"": None} for leaves in self.parameters.values())
        return self.positional if is_plain and self.positional == len(self.parameters) else None

    def is_flat(self) -> bool:
        """Whether the model is called just as its graph is."""
        count = 0 if self.result is None else len(self.result["items"])
        flat_tuple = {"list": False, "items": [None] * count}
        return (
            self._plain_count is not None
            and (self.result is None or (self.result == flat_tuple and count != 1))
            and not (self.literals or self.layouts or self.trains)
        )

    def flatten(self, graph: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if (
            not kwargs
            and len(args) == self._plain_count
            and all(isinstance(x, Tensor) for x in args)
        ):
            return list(args)
        given = dict(zip(self.parameters, args, strict=False)) | dict(kwargs)
        is_whole = given.keys() == self.parameters.keys() and len(given) == len(args) + len(kwargs)
        if not is_whole or len(args) > self.positional:
            raise TypeError(
                f"{graph}: it got {len(args)} inputs by position and {list(kwargs)} by name. It "
                f"was compiled for {list(self.parameters)}, the first {self.positional} by either."
            )
        if self.keywords and [name for name in kwargs if name in self.keywords] != self.keywords:
            raise TypeError(
                f"{graph}: its result depends on the order of its keywords. Pass them in the order "
                f"that it was compiled with: {self.keywords}."
            )
        inputs = []
        for name, wanted in self.parameters.items():
            leaves = _leaves(given[name])
            if leaves.keys() != wanted.keys():
                raise TypeError(
                    f"{graph}: input {name!r} has the parts {list(leaves)}, but was compiled with "
                    f"{list(wanted)}. Compile the graph again."
                )
            if self.is_ordered and list(leaves) != list(wanted):
                raise TypeError(
                    f"{graph}: its result may depend on the order of the items in input {name!r}. "
                    f"Pass them in the order that it was compiled with: {list(wanted)}."
                )
            for path, fixed in wanted.items():
                if fixed is None:
                    inputs.append(leaves[path])
                elif repr(leaves[path]) != fixed:
                    raise ValueError(
                        f"{graph}: input {name + path!r} is {leaves[path]!r}, but was compiled as "
                        f"the constant {fixed}. Pass a tensor, or compile the graph again."
                    )
        for name, sequences in self.sequences:
            if describe_sequences(given[name]) != sequences:
                raise ValueError(
                    f"{graph}: input {name!r} has a list where it was compiled with a tuple, or "
                    "the reverse. Pass the same constant, or compile the graph again."
                )
        return inputs

    def check(self, graph: str, arguments: Sequence[Any], training: bool) -> None:
        """Raises if the model would not do what was traced. ``training`` is the graph's mode."""
        if self.trains and not training:
            raise training_error(graph)
        for at, layout in self.layouts:
            if isinstance(arguments[at], Tensor) and not has_layout(arguments[at], layout):
                names = self.input_names()
                raise ValueError(
                    f"{graph}: {f'input {names[at]!r}' if at < len(names) else 'a weight'} lies "
                    f"otherwise in memory than when it was traced, which was as {layout}. That "
                    "matters to as_strided, to code that asks for strides, and to a write beside "
                    "reshape or contiguous. Compile the graph again for this layout."
                )

    def build(self, outputs: Sequence[Any], spec: Any) -> Any:
        """The model's result, in its own types if there is a spec."""
        leaves = list(outputs)
        for at, literal in self.literals.items():
            leaves.insert(int(at), literal)
        return build_result(self.result, iter(leaves)) if spec is None else spec.unflatten(leaves)
