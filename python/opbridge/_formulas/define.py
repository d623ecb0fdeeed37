"""``@opbridge.formula``, ``@lib.op.formula`` and ``@opbridge.kernel``."""

from collections.abc import Callable
from typing import Any, TypeVar

from opbridge import _native
from opbridge._formulas.dependencies import hook
from opbridge._formulas.op_formula import OpFormula, digest_of_formulas
from opbridge._formulas.parameters import check_takes, read_parameters
from opbridge._formulas.python_kernel import checked_kernel
from opbridge._native import Op
from opbridge._op import document, op_named

Function = TypeVar("Function", bound=Callable[..., Any])


def formula(signature: str, *, namespace: str) -> Callable[[Callable[..., Any]], Op]:
    """Make an op of a function that is written with PyTorch's ops.

    The function takes the signature's parameters in order, and returns its outputs. It is traced
    and compiled when it is first needed, and so is each of its derivatives. The op has the
    function's name, unless the signature starts with one.
    """
    _check_is_text("formula", signature)

    def define(function: Callable[..., Any]) -> Op:
        name, parameters = read_parameters(_name_of(function), signature)
        inputs = [each for each in parameters if not each.is_output]
        check_takes(f"{namespace}::{name}", function, inputs)
        is_news = f"{namespace}::{name}" in hook("arguments").definitions
        op = _define(namespace, name, signature, None, "cpu")
        OpFormula(op, function).install(is_news)
        return op

    return define


def kernel(
    signature: str, *, namespace: str, device: str = "cpu"
) -> Callable[[Callable[..., Any]], Op]:
    """Make an op of a function that fills its outputs, such as one that launches a Triton kernel.

    The function takes the signature's parameters, and then its outputs. It sees ``...`` as one
    axis. A kernel for the other device joins the same op, and ``<op>_backward`` is its backward.
    """
    _check_is_text("kernel", signature)
    if device not in ("cpu", "cuda"):
        raise ValueError(f"opbridge.kernel: the device is {device!r}. Give 'cpu' or 'cuda'.")

    def define(function: Callable[..., Any]) -> Op:
        name, parameters = read_parameters(_name_of(function), signature)
        check_takes(f"{namespace}::{name}", function, parameters)
        checked = checked_kernel(f"{namespace}::{name}", function, parameters)
        return _define(namespace, name, signature, checked, device)

    return define


def _check_is_text(decorator: str, signature: Any) -> None:
    if not isinstance(signature, str):
        raise TypeError(
            f'opbridge.{decorator}: give a signature first, such as "(x: T[...]) -> (y: T[...])".'
        )


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _define(namespace: str, name: str, signature: str, function: Any, device: str) -> Op:
    text = _native.define_op(namespace, name, signature, function, device == "cuda")
    op = op_named(namespace, name)
    document(op, text)
    return op


def _give_formula(self: Op, function: Function) -> Function:
    """Give this op a formula, for the dtypes, devices and derivatives that it lacks."""
    OpFormula(self, function).install(is_news=True)
    return function


def connect() -> None:
    """Once the plugin has run its hooks."""
    Op.formula = _give_formula  # type: ignore[method-assign]
    hook("compiler_guard").digests.append(digest_of_formulas)
