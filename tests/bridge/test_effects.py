"""Ops with no result, and ops with an absent one, under PyTorch's compilers."""

import pytest
import torch
from torch.testing import assert_close

import opbridge
from support import built_module, compiled, run_python


class Checked(torch.nn.Module):
    def __init__(self, check):
        super().__init__()
        self.check = check

    def forward(self, x):
        self.check(x - 1)
        return x * 2


def assert_checks(function):
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    function(x).sum().backward()
    assert x.grad.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="element 1 is not positive"):
        function(torch.tensor([2.0, 1.0], requires_grad=True))


@pytest.mark.parametrize(
    ("op", "backend"),
    [
        ("require_positive", "eager"),
        ("require_positive", "aot_eager"),
        ("require_positive", "inductor"),
        ("spot_check", "aot_eager"),
    ],
)
def test_a_check_survives_compiling(corners, op, backend):
    assert_checks(compiled(Checked(getattr(corners, op)), backend))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("op", ["require_positive", "spot_check"])
def test_a_check_survives_export(corners, op, strict):
    program = torch.export.export(Checked(getattr(corners, op)), (torch.ones(2),), strict=strict)
    assert_checks(program.module())
    assert_checks(program.run_decompositions().module())


def test_checks_in_and_before_a_branch(corners):
    @compiled
    def model(x, y):
        corners.require_positive(y)
        return torch.cond(x[0] < 0, lambda x: corners.require_positive(x[1:]) or -x, torch.abs, [x])

    good, bad = torch.tensor([-1.0, 2.0]), -torch.ones(2)
    assert model(good, torch.ones(2)).tolist() == [1, -2]
    for inputs in (bad, torch.ones(2)), (good, bad):
        with pytest.raises(RuntimeError, match="is not positive"):
            model(*inputs)


def test_the_plugin_alone_keeps_checks_and_checks_scalars():
    printed = run_python(
        """
        import sys, torch
        torch.ops.load_library(sys.argv[1])
        torch.ops.opbridge.load_module(sys.argv[2], "alone")
        ops, x = torch.ops.alone, torch.zeros(1)
        checked = torch.compile(lambda x: ops.require_positive(x) or x + 1, backend="aot_eager")
        for call in lambda: checked(x), lambda: ops.scale(x, torch.nn.Parameter(x[0])):
            try:
                call()
            except RuntimeError as error:
                print(error)
        assert "opbridge" not in sys.modules
        """,
        opbridge.plugin_path(),
        built_module("tests/bridge/modules/corners.cpp"),
    )
    assert "is not positive" in printed
    assert "derivative would be lost" in printed


def test_aot_inductor_takes_absent_outputs_and_keeps_checks(corners, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, total, x):
            corners.require_positive(x)
            _, a = corners.double_both(x)
            b, c = corners.double_both(x, a)
            _, d = corners.add_and_double_(total, b, None)
            return a, b, c, d

    total, x = torch.zeros(2), torch.tensor([1.0, 2.0])
    program = torch.export.export(Model(), (total.clone(), x))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    model = torch._inductor.aoti_load_package(path)
    assert_close([*model(total, x), total], [2 * x, 4 * x, 2 * x, 8 * x, 4 * x])
    with pytest.raises(RuntimeError):
        model(total, -x)
