"""opbridge.testing.check_op passes sound kernels, and finds each kind of fault."""

import re
import unittest

import pytest
import torch

import opbridge
from library.checks import REFERENCES
from opbridge.testing import check_op
from support import ROOT


@pytest.fixture(scope="module")
def broken():
    return opbridge.load_source(
        ROOT / "tests/python/modules/broken.cpp", namespace="broken", flags=["-O1"]
    )


def twice(x):
    return 2 * x


@pytest.mark.parametrize(
    ("name", "fault", "smallest"),
    [
        ("wrong_in_one_dtype", "'y' differs from the reference", "float16[1]"),
        ("wrong_gradient", "the gradient of 'x' differs", "float32[1]"),
        ("ignore_strides", "'y' differs.*every other element", "float32[2]"),
        ("strided_gradient", "the gradient of 'x' differs.*every other element", "float32[2]"),
        ("assume_alignment", "'y' differs.*offset by one element", "float32[1]"),
        ("sum_from_first", "'y' differs", "float32[0]"),
        ("skip_tail", "left 1 elements of 'y' unwritten", "float32[5]"),
        ("overrun", "wrote outside 'y', at byte 4 from", "float32[1]"),
        ("underrun", "wrote outside 'y', at byte -4 from", "float32[1]"),
        ("overrun_in_gradient", "_backward: the kernel wrote outside 'grad_x'", "float32[1]"),
        ("mutate", "changed 'x', which the signature does not mark mut", "float32[1]"),
        ("running_sum", "marked @rowwise, but a row of 'y' depends on others", "float32[2]"),
    ],
)
def test_a_broken_kernel(broken, name, fault, smallest):
    references = {"sum_from_first": lambda x: 2 * x.sum(), "running_sum": lambda x: x.cumsum(0)}
    x = torch.randn(8)
    before = x.clone()
    with pytest.raises(
        AssertionError, match=f"(?s)^broken::{name}: .*{fault}.*{re.escape(smallest)}$"
    ):
        check_op(getattr(broken, name), references.get(name, twice), [(x,)])
    assert torch.equal(x, before)


def test_a_sound_kernel_from_unittest(broken):
    class Case(unittest.TestCase):
        def runTest(self):
            check_op(
                torch.ops.broken.twice, twice, [{"x": 9 * torch.randn(2, 3)}, torch.tensor(3.0)]
            )

    result = Case().run()
    assert result.wasSuccessful(), result.errors + result.failures


def test_opcheck_is_run(broken):
    with torch.library._scoped_library("broken", "FRAGMENT") as library:
        torch.library.register_fake(
            "broken::twice", lambda x: x.new_empty(5), lib=library, allow_override=True
        )
        with pytest.raises(AssertionError, match=r"opcheck.*test_faketensor"):
            check_op(broken.twice, twice, [torch.ones(2)])


def test_tolerances_can_be_given(broken):
    check_op(broken.wrong_in_one_dtype, twice, [torch.ones(2)], rtol=0.02)
    with pytest.raises(AssertionError):
        check_op(broken.wrong_in_one_dtype, twice, [torch.ones(2)], rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("vadd", lambda: (torch.randn(3, 1, 5), torch.randn(2, 5))),
        ("rms_norm", lambda: (torch.randn(2, 3, 5), torch.randn(5), 1e-3)),
        ("swiglu", lambda: torch.randn(2, 3, 5).unbind()),
        ("rope", lambda: (torch.randn(2, 3, 4), *torch.randn(2, 3, 4))),
        ("cross_entropy", lambda: (torch.randn(3, 5), torch.tensor([4, -100, 0]))),
    ],
)
def test_the_bundled_ops_pass(name, sample):
    check_op(getattr(opbridge.ops, name), REFERENCES[name], [sample()])


def test_lists_dynamic_outputs_and_writes_in_place(interfaces):
    def append_(cache, keys, positions):
        cache[torch.arange(len(cache)), positions] = keys

    check_op(
        interfaces.append_,
        append_,
        [(torch.randn(2, 3, 4), torch.randn(2, 4), torch.tensor([2, 0]))],
    )
    check_op(interfaces.positives, lambda x: x[x > 0], [torch.randn(6)])
    check_op(
        interfaces.total,
        lambda xs, _: sum(x.sum() for x in xs),
        [([torch.randn(2, 3), torch.randn(4)], "sum")],
    )


def test_mistakes_of_the_caller(broken):
    with pytest.raises(TypeError, match="is not an op"):
        check_op(twice, twice, [torch.ones(1)])
    with pytest.raises(RuntimeError, match="aten::relu: no module that opbridge loaded"):
        check_op(torch.ops.aten.relu, twice, [torch.ones(1)])
    with pytest.raises(ValueError, match="no samples"):
        check_op(broken.twice, twice, [])
    with pytest.raises(TypeError, match="does not fit"):
        check_op(broken.twice, twice, [(torch.ones(1), 2)])
    with pytest.raises(ZeroDivisionError):
        check_op(broken.twice, lambda x: 1 / 0, [torch.ones(1)])
