"""What a formula's trace leaves free, what it follows, and what it refuses."""

import concurrent.futures
import math
import pickle
import random
import threading
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opbridge
from support import fresh_namespace, python_calls, run_python
from support.formulas import UNARY, formula

PER_THREAD = threading.local()
WITH_FLOAT = "f(x: T[...], k: float) -> (y: T[...])"


def test_one_trace_serves_all_sizes_and_floats_with_no_python(device):
    traces = []

    def wave(x, a, shift):
        traces.append(x.dtype)
        return torch.sin(x * a + shift / 2) * (1 - shift) / x.shape[-1] ** 0.5

    op = formula("(x: T[..., D], a: T[D], shift: float = 0.25) -> (y: T[..., D]) @rowwise", wave)
    op(torch.ones(2, 2, device=device), torch.ones(2, device=device))
    x, a = torch.randn(9, 5, device=device).t(), torch.randn(9, device=device)
    results = []
    assert python_calls(lambda: results.extend([op(x, a, -3.5), op(x, a, shift=0)])) == []
    op(x.double(), a.double())
    assert traces == [torch.float32, torch.float64]
    assert_close(results, [wave(x, a, -3.5), wave(x, a, 0.0)])
    assert pickle.loads(pickle.dumps(op)) is op


def test_a_warm_backward_runs_no_python_of_ours():
    op, x = formula(UNARY, lambda x: x.sin()), torch.randn(3, requires_grad=True)
    op(x).sum().backward()
    calls = [python_calls(lambda f=f: f(x).sum().backward()) for f in (op, torch.sin)]
    assert calls[0] == calls[1]


def test_branches_on_sizes_and_scalars_are_followed():
    def piecewise(x, k, power, flip, mode):
        y = x * k if k > 0.5 else x - k
        y = y**power if x.shape[0] % 2 else y + power
        return (y.flip(0) if flip else y) / (x.shape[0] if mode == "mean" else 1)

    op = formula(
        "(x: T[N], k: float, power: int, flip: bool, mode: {sum, mean}) -> (y: T[N])", piecewise
    )
    cases = [(4, 0.7, 2, False, "sum"), (5, 0.7, 2, False, "sum"), (6, 0.5, -3, False, "sum")]
    cases += [(7, 0.9, 3, False, "sum"), (1, 0.1, 0, True, "mean"), (0, 1.0, 1, True, "sum")]
    for size, *scalars in cases * 2:
        x = torch.rand(size) + 1
        assert_close(op(x, *scalars), piecewise(x, *scalars))


FLOAT_USES = {
    "arithmetic": lambda x, k: (k - x) * k + k / (x * x + 1) + torch.add(x, x, alpha=k),
    "choices": lambda x, k: torch.where(x > k, k, x.clamp(-k, 2 * k)) + x.masked_fill(x < 0, k),
    "activations": lambda x, k: F.leaky_relu(x, k) + torch.full_like(x, k) + x.abs() ** k,
}


@pytest.mark.parametrize("use", FLOAT_USES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_floats_stay_free(use, dtype):
    op, x = formula(WITH_FLOAT, FLOAT_USES[use]), torch.randn(40).to(dtype)
    op(x, 0.3)
    assert python_calls(lambda: op(x, 0.7)) == []
    loose = {"rtol": 0.03, "atol": 0.03} if dtype is torch.bfloat16 else {}
    assert_close(op(x, 0.7), FLOAT_USES[use](x, 0.7), **loose)


def test_a_float_has_a_python_numbers_dtype():
    op = formula(
        "f(n: int64[N], s: T[], k: float) -> (y: float32[N], t: T[])",
        lambda n, s, k: (n * k, s * k),
    )
    assert_close(
        op(torch.arange(3), torch.tensor(2.0), 0.5), (torch.arange(3) * 0.5, torch.tensor(1.0))
    )


def test_numbers_that_python_reads_are_fixed_and_checked():
    def scaled(x, k):
        return x * math.exp(k) * {2: 10, 3: 20}[x.shape[0]]

    op = formula(WITH_FLOAT, scaled)
    for size, k in (2, 0.5), (3, 0.5), (3, 1.5), (2, 0.5):
        assert_close(op(torch.ones(size), k), scaled(torch.ones(size), k))


def test_code_that_asks_for_a_numbers_type_gets_a_plain_number():
    op = formula(
        WITH_FLOAT, lambda x, k: x * k if isinstance(k, float) and type(x.shape[0]) is int else x
    )
    for call in op, torch.compile(op, backend="aot_eager", dynamic=True):
        assert call(torch.ones(3), 2.0).tolist() == [2] * 3


def test_special_floats():
    op, x = formula(WITH_FLOAT, lambda x, k: x * (1 / k) if k == k else x), torch.ones(2)
    for k, expected in (2.0, 0.5), (math.inf, 0.0), (math.nan, 1.0):
        assert op(x, k).tolist() == [expected] * 2
    with pytest.raises(ZeroDivisionError):
        op(x, 0.0)


def test_pytorch_takes_over_after_too_many_traces(monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", "fuse")
    op, x = (
        formula("f(x: T[N], n: int) -> (y: T[N])", lambda x, n: x * len(range(n))),
        torch.ones(2),
    )
    assert [op(x, n)[0].item() for n in range(20)] == list(range(20))
    assert python_calls(lambda: op(x, 15)) == []
    assert "<lambda>" in python_calls(lambda: op(x, 19))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum(0), r"gives 'y' as float32\[3\], but the signature says float32\[2, 3\]"),
        (lambda x: x.t(), r"float32\[3, 2\], but"),
        (lambda x: x.double(), "float64"),
        (lambda x: (x, x), "returns 2 values"),
        (lambda x: None, "as NoneType"),
        (lambda x: x if x.sum() > 0 else -x, "branches on a tensor's values"),
        (lambda x: x if torch.equal(x, x * 2) else -x, "branches on a tensor's values"),
        (lambda x: x.mul_(2), "writes 'x', which the signature does not mark mut"),
        (lambda x: F.dropout(x), "draws random numbers"),
        (lambda x: x * random.random(), "draws from 'random'"),
        (lambda x: x * getattr(PER_THREAD, "k", 1), "draws from 'PER_THREAD'"),
        (lambda x: x * (2 if x.requires_grad else 3), "asks whether gradients are needed"),
    ],
)
def test_refusals(function, message):
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match=f"::f: its formula.*{message}"):
        formula(UNARY, function)(x)
    assert x.eq(1).all()


def test_a_shape_that_fits_only_by_chance_is_refused_later():
    op = formula("f(x: T[M, N]) -> (y: T[M, N])", lambda x: x.t())
    assert_close(op(torch.eye(2)), torch.eye(2))
    with pytest.raises(RuntimeError, match="but the signature says"):
        op(torch.ones(2, 3))


def test_an_error_gives_sizes_as_numbers():
    head = formula("head(x: T[N], k: int) -> (y: T[min(N, k)])", lambda x, k: x[:k])
    with pytest.raises(RuntimeError, match=r"N is 4 .* k is -1"):
        head(torch.ones(4), -1)


def test_captured_tensors_are_refused_however_they_are_reached():
    weight, array, layer = torch.ones(3), numpy.ones(3, "float32"), torch.nn.Linear(3, 3)
    holder = types.SimpleNamespace(hidden=weight)
    for function in [
        lambda x: x * weight,
        lambda x: x * torch.from_numpy(array),
        lambda x: layer(x),
        lambda x: x * vars(holder)["hid" + "den"],
    ]:
        with pytest.raises(RuntimeError, match="from outside, whose later changes"):
            formula(UNARY, function)(torch.ones(3))
    inside = formula(UNARY, lambda x: x * torch.tensor([1.0, 2.0, 3.0]))
    assert inside(torch.ones(3)).tolist() == [1, 2, 3]


def test_bad_definitions_register_nothing():
    namespace = fresh_namespace()
    with pytest.raises(TypeError, match=r"takes \(b, a\), but gets \(a, b\)"):
        opbridge.formula("f(a: T[N], b: T[N]) -> (y: T[N])", namespace=namespace)(
            lambda b, a: a - b
        )
    with pytest.raises(RuntimeError, match="cannot name an op"):
        opbridge.formula("(x: T[N]) -> (y: T[N])", namespace=namespace)(lambda x: x)
    assert not hasattr(getattr(torch.ops, namespace), "f")


def test_results_are_new_tensors_with_the_signatures_layout():
    op = formula("f(x: T[*]) -> (same: like x, twin: like x)", lambda x: (x, x))
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for call in op, torch.compile(op, backend="aot_eager", fullgraph=True):
        same, twin = call(x)
        assert len({y.data_ptr() for y in (x, same, twin)}) == 3
        assert same.stride() == x.stride()
        assert_close(twin, x)


def test_writes_in_place():
    def step_(total, x, k):
        total[1:] += x[1:] * k
        return x + 1

    op = formula("(total: mut T[N], x: T[N], k: float) -> (y: T[N])", step_)
    total = torch.arange(8.0)
    assert op(total[::2], total[::2], 2.0).tolist() == [1, 3, 5, 7]
    assert total.tolist() == [0, 1, 6, 3, 12, 5, 18, 7]
    assert total._version > 0
    torch.library.opcheck(op._overload, (torch.ones(3), torch.ones(3), 0.5))


def test_sizes_that_depend_on_data():
    op = formula("f(x: T[N]) -> (y: T[dyn K])", lambda x: x[x > 0] * 2)
    x = torch.tensor([1.0, -1, 3], requires_grad=True)
    op(x).sum().backward()
    assert op(x).tolist() == [2, 6]
    assert x.grad.tolist() == [2, 0, 2]
    assert torch.compile(op, backend="aot_eager", fullgraph=True)(x).tolist() == [2, 6]


def test_an_rng_parameter_gives_both_passes_one_draw():
    op = formula("f(x: T[N], state: rng(N)) -> (y: T[N])", lambda x, state: x * (state % 2))
    x = torch.ones(64, requires_grad=True)
    y = op(x)
    y.sum().backward()
    assert_close(x.grad, y.detach())
    assert 0 < y.sum() < 64


def test_the_default_dtype_is_part_of_a_trace():
    op = formula("f(x: T[N]) -> (y: T[N])", lambda x: x + torch.full(x.shape, 0.1))
    x = torch.zeros(2, dtype=torch.float64)
    assert op(x)[0] != 0.1
    torch.set_default_dtype(torch.float64)
    try:
        assert op(x)[0] == 0.1
    finally:
        torch.set_default_dtype(torch.float32)


def test_autocast_casts_by_the_signature():
    def product(a, b):
        return a @ b

    lower = formula("(a: T[M, K], b: T[K, N]) -> (y: T[M, N]) @autocast(lower)", product)
    promoted = formula("(a: T[M, K], b: T[K, N]) -> (y: T[M, N])", product)
    a, b = torch.randn(2, 3, requires_grad=True), torch.randn(3, 4)
    with torch.autocast("cpu"):
        for wrap in (
            (lambda f: f),
            (lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)),
        ):
            assert_close(wrap(lower)(a, b), a @ b)
            y = wrap(promoted)(a, b.bfloat16())
            assert y.dtype is torch.float32
            assert_close(
                torch.autograd.grad(y.sum(), a)[0][0],
                b.bfloat16().float().sum(1),
                rtol=0.02,
                atol=0.02,
            )


def test_threads_may_race_for_the_first_call():
    op = formula(WITH_FLOAT, lambda x, k: (x * k).tanh())

    def work(size):
        x = torch.randn(size, requires_grad=True)
        for _ in range(20):
            ours, theirs = (
                torch.autograd.grad(y.sum(), x) for y in (op(x, size), (x * size).tanh())
            )
            assert_close(ours, theirs, rtol=1e-4, atol=1e-4)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2, 6)))


def test_importing_and_defining_load_no_tracer():
    code = """
        import sys, opbridge, torch
        opbridge.formula("f(x: T[N]) -> (y: T[N])", namespace="mine")(lambda x: x)
        x = torch.ones(2, requires_grad=True)
        opbridge.ops.swiglu(x, x).sum().backward()
        print([name for name in ("sympy", "torch._dynamo") if name in sys.modules])
    """
    assert run_python(code) == "[]"
