"""Compares both ways of compiling with eager mode. PyTorch's own tracing is the control.

A fault is a wrong result or an exception that the control does not share.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
import re
import warnings
from collections.abc import Callable
from unittest import mock

import torch
import torch._export.utils
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import opbridge

#: What `opbridge.compile` says of calls that it was not compiled for.
REFUSALS = re.compile("it was traced for|the graph was built for|with these inputs it must be")
# Export lists all of PyTorch's ops some sixty times in each trace, which is most of a small one.
_list_ops_once = functools.cache(torch._export.utils._materialize_cpp_cia_ops)


@dataclasses.dataclass
class Case:
    #: A function or a module, of tensors alone.
    model: Callable
    #: Each makes fresh inputs. The first gives the example, which may not be refused.
    calls: list[Callable]
    #: For each input, the axes that vary. None for fixed shapes.
    varying: list | None = None
    autocast: bool = False
    #: From a result's number and dtype, the share of its largest value that it may miss by.
    tolerance: Callable = lambda number, dtype: {1: 0.3, 2: 4e-2, 4: 2e-4}.get(dtype.itemsize, 1e-7)
    #: Refusals that are right for this case, even of its example.
    refusals: str = "$^"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def _compile(case, model, entry, is_control):
    if entry == "backend":
        torch.compiler.reset()
        backend = "aot_eager" if is_control else "opbridge"
        return torch.compile(model, backend=backend, dynamic=case.varying is not None)
    example = tuple(x.detach() for x in case.calls[0]())
    axes = case.varying and tuple(dict.fromkeys(x, torch.export.Dim.AUTO) for x in case.varying)
    shapes = {"inputs": axes} if axes else None
    if not is_control:
        return opbridge.compile(model, example, shapes)
    example = tuple(x.clone() for x in example)
    return (
        torch.export.export(model, example, dynamic_shapes=shapes).run_decompositions({}).module()
    )


@contextlib.contextmanager
def _modes(case, entry):
    with torch.autocast("cpu", enabled=case.autocast), torch.set_grad_enabled(entry == "backend"):
        yield


def _observe(case, entry, run, model, make_inputs):
    """The results, what became of the inputs and buffers, and the gradients."""
    inputs = make_inputs()
    leaves = [x for x in [*inputs, *model.parameters()] if x.requires_grad]
    torch.manual_seed(42)
    with _modes(case, entry):
        results = pytree.tree_leaves(run(*inputs))
    seen = [x.detach().clone() if isinstance(x, Tensor) else x for x in results]
    seen += [x.detach().clone() for x in [*inputs, *model.buffers()]]
    ends = [y for y in results if isinstance(y, Tensor) and y.requires_grad]
    ends = [y for y in ends if y.is_floating_point() and y.layout == torch.strided]
    if entry != "backend" or not ends or not leaves:
        return seen, []
    weights = [torch.arange(y.numel()).cos().view(y.shape).to(y.dtype) for y in ends]
    return seen, torch.autograd.grad(ends, leaves, weights, materialize_grads=True)


def _assert_near(got, wanted, tolerance):
    if not isinstance(wanted, Tensor):
        return torch.testing.assert_close(got, wanted) if isinstance(wanted, float) else None
    if wanted.layout != torch.strided:
        got, wanted = got.to_dense(), wanted.to_dense()
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    scale = max(1, wanted.to(torch.complex128).abs().nan_to_num(0, 0, 0).max().item())
    return torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)


def _assert_same(case, got, wanted):
    for number, (one, other) in enumerate(zip(got[0], wanted[0], strict=True)):
        assert isinstance(other, Tensor | float) or one == other, f"{one} is not {other}"
        dtype = torch.bfloat16 if case.autocast else getattr(other, "dtype", torch.float64)
        _assert_near(one, other, case.tolerance(number, dtype))
    sizes = [x.itemsize for x in wanted[0] if isinstance(x, Tensor) and x.is_floating_point()]
    is_narrow = case.autocast or 2 in sizes
    for one, other in zip(got[1], wanted[1], strict=True):
        _assert_near(one, other, 6e-2 if is_narrow else 1e-3)


def _failures(case, entry, is_control):
    """The exception for each call that eager mode takes, or None."""
    model = case.model if isinstance(case.model, nn.Module) else Function(case.model)
    eager, own = copy.deepcopy(model), copy.deepcopy(model)
    run = None
    for number, make_inputs in enumerate(case.calls):
        own.load_state_dict(eager.state_dict())
        try:
            wanted = _observe(case, entry, eager, eager, make_inputs)
        except Exception:
            if number == 0:
                return
            continue
        try:
            with _modes(case, entry):
                run = run or _compile(case, own, entry, is_control)
            _assert_same(case, _observe(case, entry, run, own, make_inputs), wanted)
        except Exception as error:
            yield number, error
            if run is None:
                return
        else:
            yield number, None


@contextlib.contextmanager
def _quiet_and_quick():
    logging.disable(logging.CRITICAL)
    patch = mock.patch("torch._export.utils._materialize_cpp_cia_ops", _list_ops_once)
    try:
        with patch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def compare_with_eager(case, entry):
    """A word for each call: right, refused or pytorch, for a fault that the control has too.

    Raises the first fault that is opbridge's own.
    """
    outcomes = []
    with _quiet_and_quick():
        for number, error in list(_failures(case, entry, is_control=False)):
            is_other_size = number > 0 and entry == "compile"
            if error is None:
                outcomes.append("right")
            elif re.search(case.refusals, str(error)) or (
                is_other_size and REFUSALS.search(str(error))
            ):
                outcomes.append("refused")
            elif _control_fails(case, entry, number, error):
                outcomes.append("pytorch")
            else:
                raise AssertionError(f"call {number}: {type(error).__name__}: {error}") from error
    return outcomes


def _control_fails(case, entry, number, error):
    """Export's own wrong results at other sizes, or with other strides, excuse none of ours."""
    if entry == "compile" and isinstance(error, AssertionError):
        case = dataclasses.replace(case, calls=[case.calls[number]], varying=None)
        if not all(x.is_contiguous() for x in case.calls[0]()) and case.refusals != Case.refusals:
            return False
        number = 0
    return dict(_failures(case, entry, is_control=True)).get(number, error) is not None
