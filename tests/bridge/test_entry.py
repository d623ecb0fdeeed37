"""`lib.op` as a Python object."""

import copy
import inspect
import pickle
import pydoc

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from support import ROOT, python_calls, run_python


def test_plain_calls_run_no_python(calculus):
    x, bias = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    assert python_calls(lambda: calculus.affine(x, bias, scale=3)) == []
    assert python_calls(lambda: calculus.affine(x.as_subclass(Subclass))) != []


class Subclass(torch.Tensor):
    pass


def test_subclasses_and_modes_see_the_op(calculus):
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    x = torch.ones(2)
    assert type(calculus.square(x.as_subclass(Subclass))) is Subclass
    with type("Mode", (TorchFunctionMode,), {"__torch_function__": record})():
        calculus.square(x)
    with type("Mode", (TorchDispatchMode,), {"__torch_dispatch__": record})():
        calculus.square(x)
    assert seen == [torch.ops.calculus.square.default] * 2


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((), {}),
        ((None,), {}),
        ((1.0,), {}),
        ((torch.ones(1), 1.5), {}),
        ((torch.ones(1), 2**70), {}),
        ((torch.ones(1), 1, 1.0, True, 5), {}),
        ((torch.ones(1),), {"cuont": 1}),
        ((torch.ones(1),), {"x": torch.ones(1)}),
    ],
)
def test_bad_calls_name_the_op(layouts, args, kwargs):
    with pytest.raises(RuntimeError, match="layouts::echo"):
        layouts.echo(*args, **kwargs)


def test_repr_and_docstring_show_the_signature(calculus):
    signature = "square(x: T[...]) -> (y: T[...]) @rowwise"
    assert repr(calculus.square) == f"<op calculus::{signature}>"
    assert inspect.getdoc(calculus.square) == torch.ops.calculus.square.__doc__ == signature
    assert signature in pydoc.render_doc(calculus.square)
    assert signature in repr(calculus)


def test_copies_and_pickles_are_the_same_op(calculus):
    assert pickle.loads(pickle.dumps(calculus.square)) is calculus.square
    assert copy.deepcopy(calculus).square is calculus.square


def test_a_stored_pickle_opens():
    stored = b"copbridge._op\nrestore\n(Vopbridge_ops\nVvadd\ntR."
    assert pickle.loads(stored)(torch.ones(1), torch.ones(1)).item() == 2
    with pytest.raises(RuntimeError, match="Load its module before unpickling"):
        pickle.loads(stored.replace(b"opbridge_ops", b"never_loaded"))


def test_the_profiler_names_both_passes(calculus):
    with torch.profiler.profile() as profile:
        calculus.kept(torch.ones(1, requires_grad=True)).backward()
    assert {"calculus::kept", "calculus::kept_backward"} <= {e.name for e in profile.events()}


def test_a_million_calls_leak_nothing(layouts, calculus):
    growth = run_python(
        """
        import resource, sys, torch, opbridge
        a, b = (opbridge.load_source(f"{sys.argv[1]}/{name}.cpp", namespace=name, flags=[flag])
                for name, flag in [("layouts", "-O2"), ("calculus", "-O1")])
        x, w = torch.ones(4, 2).t(), torch.ones(4, requires_grad=True)

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

        def work(rounds):
            for _ in range(rounds):
                for _ in range(16):
                    a.add_one(x), b.kept(w), b.square_and_slope(x)
                b.affine(x, w).sum().backward()
                try:
                    a.failing(x, 0)
                except RuntimeError:
                    pass

        work(500)
        before, references = resident(), sys.getrefcount(x)
        work(20_000)
        assert sys.getrefcount(x) == references
        print(resident() - before)
        """,
        ROOT / "tests/bridge/modules",
    )
    assert int(growth) < 2**20
