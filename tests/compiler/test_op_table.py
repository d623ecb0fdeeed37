"""PyTorch's own samples, for every op in the table."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from opbridge import _native
from support.compiler import THOROUGH, compile_traced, steps, trace
from support.cuda_emulator import check_cuda_kernels, needs_nvrtc

#: Ops that one of PyTorch's functions chooses among. test_table_rows.py reaches each of them.
FAMILIES = {
    r"(reflection|replication)_pad\dd": "pad",
    r"_?upsample_nearest.*": "interpolate",
    r"(_unsafe_)?index": "__getitem__",
}


def sampled_as(op):
    found = (family for pattern, family in FAMILIES.items() if re.fullmatch(pattern, op))
    return next(found, op.removesuffix("_"))


OPS = sorted({sampled_as(re.split(r"::|\.", name)[1]) for name in _native.table_ops()})
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float64]


def powers(x, _):
    return [x**n for n in [1, 2, 3] + [0.5, -0.5, -1, -2] * x.is_floating_point()]


#: Ops that PyTorch samples under another name, or only as they appear in another op.
STAND_INS = {
    "_to_copy": ("to", None),
    "copy": ("clone", lambda x, **_: torch.ops.aten.copy(torch.empty_like(x), x)),
    "pow": ("pow", powers),
    "zero": ("zero_", torch.ops.aten.zero),
    "lift_fresh_copy": ("clone", lambda x, **_: torch.ops.aten.lift_fresh_copy(x)),
    "fill": ("fill", lambda x, value: torch.ops.aten.fill(x, value)),
}


def samples(op, dtype, device):
    name, function = STAND_INS.get(op, (op, None))
    for info in op_db:
        if name == "interpolate" and "nearest" not in info.variant_test_name:
            continue
        if info.name in (name, f"nn.functional.{name}") and dtype in info.supported_dtypes(device):
            for sample in info.sample_inputs(device, dtype):
                if not sample.kwargs.get("inplace"):
                    yield function or info.op, sample


def chosen_samples(op, number, device):
    """A spread of those for float32, and a few for two other dtypes that differ from op to op."""
    dtypes = DTYPES if THOROUGH else [DTYPES[number % 6], DTYPES[6 + number % 3]]
    for dtype in [torch.float32, *dtypes]:
        found = list(samples(op, dtype, device))
        if not THOROUGH:
            found = found[:: len(found) // (8 if dtype is torch.float32 else 2) + 1]
        yield from found


def together(cases):
    """One function and its inputs, since each graph costs a start of the compiler."""
    arguments = [((sample.input, *sample.args), sample.kwargs) for _, sample in cases]
    leaves, spec = pytree.tree_flatten(arguments, is_leaf=lambda x: isinstance(x, torch.Size))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    # Views, so that tracing tells apart two arguments that are one tensor.
    tensors = [leaves[at].detach() for at in places]

    def run(*tensors):
        given = dict(zip(places, tensors, strict=True))
        filled = spec.unflatten(given.get(at, leaf) for at, leaf in enumerate(leaves))
        return [op(*args, **kwargs) for (op, _), (args, kwargs) in zip(cases, filled, strict=True)]

    return run, tensors


def assert_same(got, wanted, label):
    for one, other in zip(pytree.tree_leaves(got), pytree.tree_leaves(wanted), strict=True):
        # PyTorch rounds to 16 bits at other points within some ops.
        loose = (
            {"rtol": 2e-2, "atol": 2e-2}
            if other.itemsize == 2 and other.is_floating_point()
            else {}
        )
        loose = (
            {"rtol": 1e-5, "atol": 1e-4}
            if other.dtype is torch.float32 and "mm" in label
            else loose
        )
        torch.testing.assert_close(
            one, other, equal_nan=True, msg=lambda m: f"{label}: {m}", **loose
        )


def check_each(check: Callable[..., None], *columns: Iterable[object]) -> None:
    """Names every row that fails, so that one op's fault hides no other's."""
    faults = []
    for row in zip(*columns, strict=True):
        try:
            check(*row)
        except AssertionError as fault:
            faults.append(str(fault))
    assert not faults, "\n\n".join(faults)


@pytest.mark.parametrize("part", range(8))
def test_samples_match_pytorch(part, device, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", "fold_constants")
    ops = OPS[part::8]
    cases = {op: list(chosen_samples(op, OPS.index(op), device)) for op in ops}
    labels = [f"{op} {sample.summary()}" for op in ops for _, sample in cases[op]]
    run, tensors = together(list(itertools.chain(*cases.values())))
    net = compile_traced(trace(run, *tensors))
    got, wanted = net(*tensors), run(*tensors)

    check_each(assert_same, got, wanted, labels)
    fused = collections.Counter(
        sampled_as(op) for step in steps(net) for op in step.partition(": ")[2].split(", ")
    )
    assert [op for op in ops if not fused[op]] == [], "no sample reached these ops' generated code"


@needs_nvrtc
def test_the_cuda_for_each_op_compiles_and_matches_pytorch_on_the_cpu():
    def some(number, op):
        found = [case for case in chosen_samples(op, number, "cpu") if is_filled(case[1].input)]
        return found if THOROUGH or "mm" in op else found[:: max(len(found) - 1, 1)]

    def is_filled(x):
        return not isinstance(x, torch.Tensor) or x.numel() > 0

    run, tensors = together([case for item in enumerate(OPS) for case in some(*item)])
    # test_table_rows.py shows that no op is left out.
    assert check_cuda_kernels(trace(run, *tensors), tensors, assert_same)


SPECIAL = [0.0, -0.0, 1e-45, -1e-40, 1e-30, 1e-8, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 6.0, 20.0]
SPECIAL += [-20.0, 88.0, 89.0, -104.0, 1e30, -1e30, float("inf"), float("-inf"), float("nan")]
UNARY = "abs neg sign floor ceil trunc round reciprocal sqrt rsqrt exp expm1 log log2 log10 log1p"
UNARY += " tanh sigmoid erf relu leaky_relu hardtanh hardsigmoid hardswish silu isnan isinf"
UNARY += " sin cos"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_values_match_pytorch(dtype, device):
    x = torch.tensor(SPECIAL, dtype=dtype, device=device)
    ops = [getattr(torch.ops.aten, name) for name in UNARY.split()]
    pairs = [torch.maximum, torch.minimum, torch.div, torch.lt, torch.ne, torch.clamp_min]
    pairs += [torch.atan2, torch.pow]

    def run(x):
        return [op(x) for op in ops] + [op(x, x[:, None]) for op in pairs]

    def compare(op: object, one: torch.Tensor, other: torch.Tensor) -> None:
        tolerances = {
            "rtol": 5 * torch.finfo(dtype).eps,
            "atol": 3e-45 if dtype.itemsize == 4 else 0,
        }
        torch.testing.assert_close(
            one, other, equal_nan=True, msg=lambda m: f"{op}: {m}", **tolerances
        )

    check_each(compare, ops + pairs, compile_traced(trace(run, x))(x), run(x))


def test_promotion_follows_pytorch(device):
    kinds = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16]
    tensors = [(torch.arange(5) * 50).to(device, dtype) for dtype in kinds]
    lone = [torch.tensor(3).to(device), torch.tensor(0.1, dtype=torch.float64).to(device)]

    def run(tensors, lone):
        pairs = [*itertools.combinations(tensors, 2), *itertools.product(tensors, [*lone, 2, 0.1])]
        return [a * b for a, b in pairs] + [a > b for a, b in pairs[::3]]

    net = compile_traced(trace(run, tensors, lone))
    flat = pytree.tree_leaves((tensors, lone))
    torch.testing.assert_close(list(net(*flat)), run(tensors, lone))
    assert not [step for step in steps(net) if step.startswith("aten::")]


def test_kernels_that_differ_only_in_dtype_are_not_merged():
    """GCC 12 took such tails for one function, and compared integers as floats."""
    dtypes = [torch.float32, torch.int32, torch.int64, torch.float64]
    inputs = [(torch.arange(5) * sign - 9).to(dtype) for dtype in dtypes for sign in (1, -1)]

    def run(*inputs):
        return [a > b for a, b in zip(inputs[::2], inputs[1::2], strict=True)]

    torch.testing.assert_close(list(compile_traced(trace(run, *inputs))(*inputs)), run(*inputs))


def test_constants_are_exact(device):
    x, n = torch.ones(3).to(device, torch.float64), torch.zeros(3).to(device, torch.int64)

    def run(x, n):
        return x * 0.1234567890123456789, x * 5e-324, x * -0.0, n + (2**53 + 1), n + -(2**63)

    for got, wanted in zip(compile_traced(trace(run, x, n))(x, n), run(x, n), strict=True):
        assert torch.equal(got.view(torch.int64), wanted.view(torch.int64))


def test_a_number_that_does_not_fit_raises_as_in_pytorch():
    x = torch.ones(3, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="overflow"):
        compile_traced(trace(lambda x: x.masked_fill(x > 0, -1e9), x))(x)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-7), (torch.float64, 1e-15)])
def test_long_sums_do_not_drift(dtype, error):
    x = torch.full((1 << 20, 3), 0.1, dtype=dtype)
    got = compile_traced(trace(lambda x: (x.sum(), x.sum(0), x.view(3, -1).mean(1)), x))(x)
    tenth = x[0, 0].item()
    for result, exact in zip(got, [3 * 2**20 * tenth, 2**20 * tenth, tenth], strict=True):
        assert ((result.double() - exact).abs() <= error * exact).all()
