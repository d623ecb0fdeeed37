"""An op's signature, as the Python functions behind the op need it."""

import dataclasses
import inspect
import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from opbridge._formulas.dependencies import hook


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    is_output: bool
    is_tensor: bool
    is_list: bool
    #: Of a list of numbers, or else 0.
    length: int
    choices: list[str]
    #: The name of a tensor's dtype, if that is fixed.
    dtype: str | None
    #: For each axis after ``...``, its name if it is ``dyn``.
    dynamic: list[str]
    broadcasts: bool
    is_random: bool
    mut: bool
    nograd: bool
    saved: bool
    zeros: bool


def parameters_of(op: str) -> list[Parameter]:
    return read_parameters(op.partition("::")[2], hook("arguments").definitions[op]["signature"])[1]


def read_parameters(default_name: str, signature: str) -> tuple[str, list[Parameter]]:
    """The op's name, and its inputs and then its outputs. Nothing is registered."""
    name, parameters = json.loads(torch.ops.opbridge._parse(default_name, signature))
    return name, [Parameter(**each) for each in parameters]


def check_takes(op: str, function: Callable[..., Any], parameters: Iterable[Parameter]) -> None:
    """Arguments go by position, so the signature's names in another order would swap them."""
    names = [each.name for each in parameters]
    try:
        signature = inspect.signature(function)
    except ValueError:  # A built-in function.
        return
    try:
        own = signature.bind(*names).arguments
    except TypeError:
        own = None
    if own is None or any(key != given and key in names for key, given in own.items()):
        raise TypeError(
            f"{op}: the function takes {signature}, but gets ({', '.join(names)}), in that order. "
            "Make them agree."
        )


def bind(
    schema: Any, inputs: Iterable[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any] | None:
    """A value for each input, with None for an ``rng``. None if the call does not fit."""
    arguments = {each.name: each for each in schema.arguments}
    defaults = {
        name: each.default_value for name, each in arguments.items() if each.has_default_value()
    }
    given = dict(zip(arguments, args, strict=False)) | dict(kwargs)
    if len(given) != len(args) + len(kwargs) or (defaults | given).keys() != arguments.keys():
        return None
    values = defaults | given
    return [
        None if each.is_random else _converted(values[each.name], str(arguments[each.name].type))
        for each in inputs
    ]


def _converted(value: Any, kind: str) -> Any:
    if isinstance(value, list | tuple):
        return [_converted(item, kind) for item in value]
    if value is not None and "float" in kind:
        return torch.sym_float(value)
    is_index = value is not None and "int" in kind and not isinstance(value, torch.SymInt)
    return operator.index(value) if is_index else value


def assemble(
    inputs: Iterable[Parameter], tensors: Iterable[Any], scalars: Iterable[Any]
) -> list[Any]:
    """A value for each input, from the two lists that ``ops/formula_call.h`` describes."""
    tensor, scalar = iter(tensors).__next__, iter(scalars).__next__

    def value(parameter: Parameter) -> Any:
        if parameter.is_list:
            return [tensor() for _ in range(scalar())]
        if parameter.length:
            return [scalar() for _ in range(parameter.length)]
        if parameter.choices:
            return parameter.choices[int(scalar())]
        return tensor() if parameter.is_tensor else scalar()

    return [value(each) for each in inputs]
