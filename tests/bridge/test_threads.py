"""Kernels share PyTorch's threads, and hold neither the GIL nor a lock."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import ROOT, run_python


@pytest.mark.parametrize("through_torch_ops", [False, True])
def test_the_gil_is_released(layouts, through_torch_ops):
    flags = torch.zeros(2, dtype=torch.int64)

    def answer():
        while flags[0] == 0:
            time.sleep(0.001)
        flags[1] = 1

    threading.Thread(target=answer, daemon=True).start()
    (torch.ops.layouts if through_torch_ops else layouts).handshake(flags)
    assert flags.tolist() == [1, 1]


def test_many_threads_call_at_once(layouts):
    def work(rank):
        x = torch.full([2] * rank, float(rank))
        return all(torch.equal(layouts.add_one(x), x + 1) for _ in range(200))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_threads_come_from_pytorch(layouts):
    output = run_python(
        """
        import os, sys, torch, opbridge
        lib = opbridge.load_source(sys.argv[1], namespace="layouts", flags=["-O2"])
        x = torch.empty(1000)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.ones(10**6).sum()
            before = set(os.listdir("/proc/self/task")), os.sched_getaffinity(0)
            used = {str(thread) for thread in lib.thread_ids(x).tolist()}
            assert used <= before[0]
            assert before == (set(os.listdir("/proc/self/task")), os.sched_getaffinity(0))
            print(len(used))
        """,
        ROOT / "tests/bridge/modules/layouts.cpp",
    )
    assert output.split() == ["1", "3"]


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_workers_after_a_parallel_kernel(layouts):
    def collate(items):
        x = torch.full([10_000], float(items[0]))
        return layouts.add_one(x).sum().item(), set(layouts.thread_ids(x).tolist()) == {os.getpid()}

    layouts.thread_ids(torch.empty(10_000))
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )
    batches = iter(loader)
    workers = list(batches._workers)
    assert list(batches) == [(10_000 * (item + 1), True) for item in range(4)]
    assert [worker.exitcode for worker in workers] == [0, 0]
