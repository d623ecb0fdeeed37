"""CUDA's syntax and functions. With a GPU, the same tests hold the emulator to what it does."""

import functools
import operator
import shutil

import pytest
import torch

import opbridge
from support import ROOT, fresh_namespace
from support.emulation import MODULES, emulated, kernels_that_never_ran

BUILT = [MODULES / "language.cu", MODULES / "functions.cu"]
STREAMS = ROOT / "tests/bridge/modules/streams.cu"
SOURCES = [*BUILT, STREAMS, ROOT / "tests/cuda/scale.cu"]


@functools.cache
def library_for(device):
    if device == "cuda":
        return opbridge.load_source([*BUILT, STREAMS], namespace=fresh_namespace())
    return emulated(*BUILT, STREAMS)


@pytest.fixture
def lib(device):
    return library_for(device)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_nvcc_takes_the_same_sources():
    assert {*vars(library_for("cuda")), "launch_counts"} == {*vars(library_for("cpu"))}


def test_ways_to_launch(lib, device):
    assert lib.launches(torch.ones(1, device=device)).tolist() == list(range(12))


def test_an_argument_that_is_a_table_of_structs(lib, device):
    x = torch.arange(20.0, device=device)
    assert torch.equal(lib.mirror(x), x.flip(0))


def test_global_variables_and_small_copies(lib, device):
    assert lib.variables(torch.tensor([20.0], device=device)).tolist() == [63, 21]


def test_grids_and_blocks_of_three_dimensions(lib, device):
    x = torch.ones(2, 3, 4, 3, 5, 7, device=device)
    assert lib.grid(x).flatten().tolist() == list(range(x.numel()))


def test_ways_to_declare_shared_memory(lib, device):
    x = torch.arange(40.0, device=device)
    assert torch.equal(lib.shared(x), x.roll(6) + 160)
    assert torch.equal(lib.triple(x[:37]), 3 * x[:37])


def test_a_workspace_between_two_launches(lib, device):
    x = torch.randn(300, device=device, requires_grad=True)
    y = lib.twice(x)
    assert torch.equal(y, 2 * x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2] * 300


def test_warps_and_votes(lib, device):
    x = torch.randint(10, [64]).tolist()

    def column(own):
        def group(width):
            return x[own - own % width :][:width]

        def lanes(test):
            return sum(test(value) << lane for lane, value in enumerate(group(32)))

        return [
            *(
                group(32)[3],
                group(8)[3],
                x[own - 3 * (own % 16 >= 3)],
                x[own + 5 * (own % 32 < 27)],
            ),
            *(x[own ^ 6], x[min(own, own ^ 8)], lanes(lambda value: value > 4)),
            *(9 in group(16), 9 not in group(16), lanes(lambda value: value == x[own])),
            *(
                sum(group(16)),
                min(group(32)) - 3,
                sum(value > 4 for value in x),
                0 not in x,
                9 in x,
            ),
        ]

    rows = lib.warps(torch.tensor(x, dtype=torch.int32, device=device))
    assert rows.T.tolist() == list(map(column, range(64)))


def test_atomic_operations_and_a_fence(lib, device):
    for _ in range(3):
        x = torch.randint(10, [80]).tolist()
        totals, reals = lib.atomics(torch.tensor(x, dtype=torch.int32, device=device))
        seen, parity = sum(1 << value for value in set(x)), functools.reduce(operator.xor, x)
        assert totals.tolist() == [-sum(x), max(x), -max(x), seen, parity, sum(x)]
        assert reals.tolist() == [sum(x) / 2, max(x) + 0.5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats(dtype, lib, device):
    x = torch.randn(2, 32).double()
    a, b = x.to(dtype).double()
    # Just past a tie, by less than a float holds: rounding twice would go the other way.
    step = torch.finfo(dtype).eps
    x[0, 0], a[0] = 1 + step / 2 + 2**-40, 1 + step
    neighbours = b.view(-1, 2).flip(1).flatten()
    exact = [a, a + b, a * b, a * b + a, a.maximum(b), -a, a < b, a - b, a * b, neighbours]
    scaled = [(a * factor).to(dtype).trunc().double() for factor in (100, 200)]
    exact += [scaled[0].clamp(-128, 127), scaled[1].clamp(0, 255)]
    rows = lib.narrow(x.to(device), dtype == torch.float16)
    assert torch.equal(rows.cpu(), torch.stack(exact).to(dtype).float())


def test_scalar_functions(lib, device):
    x = torch.tensor([0.0, 0.3, 2.5, 3.5, -1.5, 1e10, -1e10, float("nan")])
    words = [word % 2**32 for word in x.view(torch.int32).tolist()]
    whole = x.double().nan_to_num()
    reals = [x.rsqrt(), x.exp(), x.nan_to_num().clamp(0, 1), x.nan_to_num(float("inf"))]
    exact = [
        whole.round().clamp(-(2**31), 2**31 - 1).tolist(),
        whole.floor().clamp(0, 2**32 - 1).tolist(),
        [word.bit_count() for word in words],
        [32 - word.bit_length() for word in words],
        [(word & -word).bit_length() for word in words],
        [int(f"{word:032b}"[::-1], 2) for word in words],
        [int.from_bytes(word.to_bytes(4, "big"), "little") for word in words],
        [word * 1000 >> 32 for word in words],
        (x.view(torch.int8).view(-1, 4).long() @ torch.tensor([1, 2, -1, 1]) + 5).tolist(),
        [16 + (word >> 28) for word in words],
        [3 * ((word + 2**23) % 2**24 - 2**23) for word in words],
    ]
    rows = lib.scalars(x.to(device)).cpu()
    torch.testing.assert_close(rows[:4].float(), torch.stack(reals), equal_nan=True)
    assert rows[4:].tolist() == exact


def test_every_kernel_has_run():
    lib = library_for("cpu")
    for test in (
        test_ways_to_launch,
        test_global_variables_and_small_copies,
        test_grids_and_blocks_of_three_dimensions,
        test_ways_to_declare_shared_memory,
        test_a_workspace_between_two_launches,
        test_warps_and_votes,
        test_atomic_operations_and_a_fence,
        test_scalar_functions,
        functools.partial(test_16_bit_floats, torch.float16),
        functools.partial(test_16_bit_floats, torch.bfloat16),
    ):
        test(lib, "cpu")
    assert kernels_that_never_ran(lib, SOURCES) == []
