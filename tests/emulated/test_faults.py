"""Each fault that is planted in a kernel is refused, or spoils the result."""

import re

import pytest
import torch

from support import ROOT, run_python
from support.emulation import MODULES, emulated, kernels_that_never_ran

SOURCES = [MODULES / "faults.cu"]
FAULTS = re.findall(r"^  k(\w+),$", SOURCES[0].read_text(), re.MULTILINE)
X = torch.arange(64.0)

REFUSALS = {
    "MisalignedLoad": r"misaligned access: .* is 8 bytes past a multiple of 16, at .*s.cu:",
    "MisalignedStore": "4 bytes past a multiple of 8",
    "MisalignedPack": "4 bytes past a multiple of 16",
    "ReadPastTheEnd": "reads 4 bytes at byte 768 of workspace 1, which has 768",
    "WritePastTheEnd": r"writes 4 bytes at byte 256 of argument 3 \(of shape \[64\]\)",
    "WriteBeforeTheStart": "writes 4 bytes at byte -4 of argument 3",
    "WriteToAnInput": "writes argument 1 .*, which is an input",
    "NullPointer": "reads 4 bytes at the address 0,",
    "HostPointer": "reads 4 bytes .* that the memory is not the host's",
    "PastAWorkspace": "writes 4 bytes at byte 768 of workspace 1",
    "PastStaticShared": "writes 4 bytes at byte 256 of shared 'fixed'",
    "PastDynamicShared": "writes 4 bytes at byte 256 of dynamic shared memory",
    "PastALocalArray": "indexes an array out of its bounds",
    "CopyPastTheEnd": "reads 320 bytes at byte 0 of argument 1",
    "StandardCopyPastTheEnd": "reads 320 bytes at byte 0 of argument 1",
    "CosinePastTheEnd": "writes 4 bytes at byte 768 of workspace 1",
    "WholePartToAnInput": "writes argument 1 .*, which is an input",
    "NoReturn": r"thread .* end of the function at .*s.cu:\d+, which must return a value",
    "NoReturnOnTheHost": "host code reaches the end of the function",
    "New": "calls malloc or new in device code, which is not emulated",
    "HostMakesAVector": "host code reads argument 1",
    "HostFillsAVariable": "cudaMemset writes the host's address of __device__ 'flag'",
    "HostCopiesFromAVariable": "cudaMemcpy reads the host's address of __constant__ 'constant'",
    "WithinNoexcept": r"a block of \(2000, 1, 1\) is past the limit",
    "PastALocalArrayByPointer": "has written past the end of a local array",
    "PastAVariable": "writes 4 bytes at byte 8 of __device__ 'variable'",
    "WriteToAConstant": "writes __constant__ 'constant', which only the host can change",
    "NoBarrierBeforeAdding": "race: .* of shared 'arrivals'",
    "NoBarrierBeforeAMaximum": "race: .* of shared 'arrivals'",
    "FenceForABarrier": "race: .* of shared 'staged'",
    "BarrierForOtherLanes": "race: .* of shared 'staged'",
    "NoBarrierAfterWrites": "race: .* of shared 'staged', which .* with no barrier",
    "NoBarrierAfterReads": "race: .* of shared 'staged', which .* with no barrier",
    "NoBarrierAfterAtomics": "race: .* of shared 'arrivals'",
    "WarpInLockstep": r"race: .* or __syncwarp\(\)",
    "OnlyAWarpBarrier": r"race: .* Add __syncthreads\(\), or use",
    "SumWithoutAtomics": "race: it reads byte 0 of shared 'arrivals', which thread .* writes",
    "BlocksWriteOnePlace": "race: it writes byte 0 of workspace 1, which another block writes",
    "ReturnBeforeABarrier": r"thread \(40, 0, 0\) .* skips the barrier at .*: it has returned",
    "TwoBarriers": r"thread \(32, 0, 0\) .* skips the barrier at .*: it waits at",
    "TwoBarriersOnOneLine": "skips the barrier",
    "ShuffleThatLanesSkip": "would wait for ever in __shfl_xor_sync at .* mask, 0xffffffff",
    "ShuffleOutsideItsMask": "is not in its mask, 0xffff",
    "WaitForAnotherBlock": "seems to loop for ever",
    "ShuffleForEver": "seems to loop for ever",
    "Assertion": r"use_memory .*, thread \(5, 0, 0\) of block \(1, 0, 0\) fails the assertion `own",
    "Trap": "calls __trap",
    "DivisionByZero": "divides an integer by zero",
    "LowestByMinusOne": "the lowest one by -1",
    "ShiftTooFar": "shifts by .* its type's width",
    "CastTooLarge": "casts a float to an integer that cannot hold it",
    "LargeLocalArray": "needs more than the 524288 bytes",
    "LargeStaticShared": "takes static shared memory past its limit of 49152",
    "LaunchFromTheDevice": "launches a kernel in device code, which is not emulated",
    "HostReadsATensor": "host code reads argument 1",
    "HostWritesAVariable": "host code writes __constant__ 'constant'",
    "AddressOfAVariable": "the host's address of __device__ 'variable'",
    "AddressOfAHostVariable": "the host's address of a global variable",
    "HostCopiesTooMuch": "cudaMemcpy writes 512 bytes at byte 0 of argument 3",
    "CallWithoutALaunch": "in nothing .* called like a function",
    "CaughtByTheHost": r"a block of \(2000, 1, 1\) is past the limit",
}
TESTED_APART = ["WriteForEver", "UnwrittenMember"]
POISONED = [fault for fault in FAULTS[1:] if fault not in [*REFUSALS, *TESTED_APART]]

LIMITS = [
    ({"blocks": [0, 1, 1]}, r"a grid of \(0, 1, 1\) is empty"),
    ({"blocks": [2**31, 1, 1]}, "a grid of .* is past the limit"),
    ({"blocks": [1, 65536, 1]}, "a grid of .* is past the limit"),
    ({"blocks": [1, 1, 65536]}, "a grid of .* is past the limit"),
    ({"threads": [1, 0, 1]}, "a block of .* is empty"),
    ({"threads": [1, 1, 65]}, "a block of .* is past the limit"),
    ({"threads": [33, 32, 1]}, "1056 threads is past the limit of 1024"),
    ({"kernel": "bounded", "threads": [129, 1, 1]}, "limit of 128 in its __launch_bounds__"),
    ({"shared": 49153}, "past the limit of 49152"),
    ({"shared": 49153, "allowed": 60000}, "past the limit of 49152"),
    ({"kernel": "bounded", "shared": 60001, "allowed": 60000}, "past the limit of 60000"),
    ({"kernel": "bounded", "allowed": 232449}, "past the limit of 232448"),
    ({"kernel": "with_shared", "shared": 48129}, "together past their limit of 49152"),
]
AT_THE_LIMITS = [
    {"blocks": [1, 65535, 1]},
    {"threads": [4, 4, 64], "shared": 49152},
    {"kernel": "bounded", "threads": [128, 1, 1], "shared": 232448, "allowed": 232448},
    {"kernel": "with_shared", "shared": 48128},
]


@pytest.fixture(scope="module")
def lib():
    return emulated(*SOURCES)


def assert_works(lib):
    assert [y.tolist() for y in lib.reverse(X, 0)] == [X.flip(0).tolist()] * 2


@pytest.mark.parametrize("fault", REFUSALS)
def test_a_fault_is_named_in_any_order_of_threads_and_harms_no_later_call(fault, lib):
    for _ in range(1 if "loop for ever" in REFUSALS[fault] else 3):
        with pytest.raises(RuntimeError, match=f"::reverse: .*{REFUSALS[fault]}"):
            lib.reverse(X, FAULTS.index(fault))
    assert_works(lib)


@pytest.mark.parametrize("fault", POISONED)
def test_what_nobody_has_written_is_nan_and_huge_of_each_sign_in_turn(fault, lib):
    results = torch.stack([torch.stack(lib.reverse(X, FAULTS.index(fault))) for _ in range(3)])
    for is_poison in (results.isnan(), results > 1e30, results < -1e30):
        assert is_poison.all(2).any(1).sum() == 1


def test_a_member_that_its_constructor_leaves_unwritten_is_huge(lib):
    assert lib.reverse(X, FAULTS.index("UnwrittenMember"))[0][5] < -1e30


def test_ctrl_c_ends_a_kernel_that_never_would():
    program = f"""
        import os, signal, subprocess, sys, torch
        from emulated.test_faults import SOURCES, X, emulated
        lib, heard = emulated(*SOURCES), []
        signal.signal(signal.SIGINT, lambda *_: heard.append(True))
        presses = ["sh", "-c", "while kill -INT $0; do sleep 0.1; done", str(os.getpid())]
        with subprocess.Popen(presses) as presser:
            try:
                lib.reverse(X, {FAULTS.index("WriteForEver")})
            except RuntimeError as error:
                print(error)
            presser.kill()
        print(any(heard))
    """
    assert run_python(program, PYTHONPATH=ROOT / "tests").endswith("is interrupted\nTrue")


@pytest.mark.parametrize(("settings", "message"), LIMITS)
def test_a_launch_past_a_limit_is_refused(settings, message, lib):
    with pytest.raises(RuntimeError, match=message):
        lib.launch(X, **settings)


@pytest.mark.parametrize("settings", AT_THE_LIMITS)
def test_a_launch_at_the_limits_runs(settings, lib):
    assert lib.launch(X, **settings) == 1


@pytest.mark.parametrize("shape", [(7, 1), (1, 100)], ids=["blocks", "threads"])
def test_three_launches_take_three_orders(shape, lib):
    orders = sorted(lib.turns(X, *shape).flatten().tolist() for _ in range(3))
    ascending, scattered, descending = orders
    assert ascending == sorted(scattered) == descending[::-1] == list(range(max(shape)))
    assert scattered not in (ascending, descending)


def test_every_kernel_has_run(lib):
    for fault in ("WaitForAnotherBlock", "LargeStaticShared"):
        with pytest.raises(RuntimeError, match=REFUSALS[fault]):
            lib.reverse(X, FAULTS.index(fault))
    assert_works(lib)
    lib.launch(X, "bounded"), lib.turns(X, 1, 1)
    assert kernels_that_never_ran(lib, SOURCES) == []
