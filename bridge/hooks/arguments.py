"""Makes scalar parameters take what those of PyTorch's own functions take.

The parser behind `torch.ops` converts whatever it can: a tensor of 2.7 becomes the int 2, None
becomes False, and a Parameter becomes a float that has no gradient. By the time a kernel runs, the
loss cannot be seen. `lib.op` comes here too, unless each scalar is a plain Python number.

Once its scalars are checked, a call of an op that has a formula goes to that op's opener.
"""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

#: By an op's name, facts about what defines it. They are another object once that has changed.
definitions: dict[str, dict[str, Any]] = {}
#: The public op of each op and of each private twin.
public_names: dict[str, str] = {}

#: Takes the arguments and the keywords, and gives the result of the call or NotImplemented.
_Opener = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_openers: dict[str, _Opener] = {}
_wrapped: set[str] = set()
_ABSENT = object()
_PLAIN = {"int": int, "float": float, "bool": bool}


def after_load(state: str) -> None:
    torch = sys.modules.get("torch")
    if torch is None:
        return
    ops = json.loads(state)["ops"]
    public_names.update({op["name"]: op["public"] for op in ops})
    loaded = {op["public"]: op["definition"] for op in ops}
    definitions.update({op: facts for op, facts in loaded.items() if facts != definitions.get(op)})
    for name in loaded.keys() - _wrapped:
        if _scalars_of(_packet(torch, name).default._schema):
            _wrap(torch, name)


def set_opener(name: str, opener: _Opener) -> None:
    """For the package opbridge. Only an op that needs it pays for a call through Python."""
    _openers[name] = opener
    check_scalars(name)


def check_scalars(name: str) -> None:
    """For the package opbridge, which also has ops that no module defines."""
    if name not in _wrapped:
        _wrap(sys.modules["torch"], name)


def _packet(torch: Any, name: str) -> Any:
    namespace, op = name.split("::")
    return getattr(getattr(torch.ops, namespace), op)


class _StandIn(functools.partial[Any]):
    """An op's hash may follow the function that this replaces, and the op may be in tables."""

    __wrapped__: Any

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _wrap(torch: Any, name: str) -> None:
    _wrapped.add(name)
    packet = _packet(torch, name)
    scalars = _scalars_of(packet.default._schema)
    for each in packet.default, packet:
        checked = _with_checks(torch, name, scalars, each._op)
        each._op = functools.update_wrapper(_StandIn(checked), each._op)
    torch.jit._builtins._register_builtin(packet._op, name)  # As TorchScript finds it.


#: A position, a name, a type, whether None will do, and the length if it is a list.
_Scalar = tuple[int, str, type, bool, int | None]


def _scalars_of(schema: Any) -> list[_Scalar]:
    found = []
    for position, argument in enumerate(schema.arguments):
        optional = argument.type.kind() == "OptionalType"
        kind = str(argument.type.getElementType() if optional or argument.N else argument.type)
        if kind in _PLAIN:
            found.append((position, argument.name, _PLAIN[kind], optional, argument.N))
    return found


def _with_checks(
    torch: Any, op: str, scalars: list[_Scalar], call: Callable[..., Any]
) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        count = len(args)
        for position, name, kind, optional, length in scalars:
            value = args[position] if position < count else kwargs.get(name, _ABSENT)
            is_plain = type(value) is kind and not length
            if is_plain or value is _ABSENT or (optional and value is None):
                continue
            if length:
                if getattr(value, "ndim", 0):
                    raise RuntimeError(
                        f"{op}: '{name}' takes a list of {length} numbers, but is given "
                        f"{type(value).__name__}. Call its tolist()."
                    )
                items = value if isinstance(value, list | tuple) else [value] * length
                value = [_number(torch, op, name, kind, item) for item in items]
            else:
                value = _number(torch, op, name, kind, value)
            if position < count:
                args = (*args[:position], value, *args[position + 1 :])
            else:
                kwargs[name] = value
        if op in _openers and (result := _openers[op](args, kwargs)) is not NotImplemented:
            return result
        return call(*args, **kwargs)

    # After a graph break at the op, Dynamo would otherwise try to compile these frames.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(checked.__code__, frames._FrameExecStrategy(skip, skip))
    return checked


def _number(torch: Any, op: str, name: str, kind: type, value: Any) -> Any:
    if type(value) is not kind and (reason := _objection(torch, kind, value)):
        raise RuntimeError(f"{op}: '{name}' takes {kind.__name__}, but {reason}")
    # The parser cannot read a traced tensor, and its error would not be a graph break.
    return value.item() if isinstance(value, torch.Tensor) else value


def _objection(torch: Any, kind: type, value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        return _objection_to_tensor(torch, kind, value)
    if hasattr(type(value), "__torch_function__") or _is_number(torch, kind, value):
        return None
    return f"is given {'None' if value is None else type(value).__name__}. Convert it."


def _is_number(torch: Any, kind: type, value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if kind is bool:
        return isinstance(value, torch.SymBool)
    if kind is float:
        theirs = (numpy.integer, numpy.floating, numpy.bool_) if numpy else ()
        return isinstance(value, (int, float, torch.SymInt, torch.SymFloat, *theirs))
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return bool(value.ndim == 0 and value.dtype.kind in "iu")
    return hasattr(type(value), "__index__") and not isinstance(value, bool | torch.SymBool)


def _objection_to_tensor(torch: Any, kind: type, value: Any) -> str | None:
    if kind is int:
        inexact = value.is_floating_point() or value.is_complex()
        fits = not inexact and value.dtype != torch.bool and value.numel() == 1
    else:
        fits = kind is float and value.dim() == 0
    if not fits:
        return f"is given a tensor of {value.dtype}{list(value.shape)}. Convert it."
    if _has_derivative(torch, value):
        return (
            "is given a tensor whose derivative would be lost. Detach it, or make the parameter a "
            "tensor in the signature."
        )
    return None


def _has_derivative(torch: Any, value: Any) -> bool:
    if value.requires_grad or torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        return True
    functorch = torch._C._functorch
    is_wrapper = functorch.is_gradtrackingtensor(value)
    return bool(is_wrapper and _has_derivative(torch, functorch.get_unwrapped(value)))
