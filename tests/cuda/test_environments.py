"""Programs that need a process of their own: a first use, a limit, another allocator, an exit.

Each function that is marked `in_a_process` is run by giving this file its name.
"""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import opbridge
from opbridge import ops

MIB = 2**20
PROGRAMS = {}


def in_a_process(allocator="", gpus=1):
    def register(program):
        settings = dict.fromkeys(["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"], allocator)
        PROGRAMS[program.__name__] = (program, settings if allocator else {}, gpus)
        return program

    return register


def reserved_after_emptying():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def running_total(x):
    return x.cumsum(1) + 1


@in_a_process()
def a_capture_fits_where_a_plain_run_does():
    x = torch.ones(8192, 8192, device="cuda")
    net = opbridge.compile(lambda x: x.cumsum(0).cumsum(1).amax(), x, cuda_graph=True)
    # Room for the two scans of one run, but not for those of a capture beside them.
    limit = reserved_after_emptying() + 3 * x.nbytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    assert [net(x).item() for _ in range(4)] == [x.numel()] * 4


@in_a_process()
def evicted_captures_give_their_memory_back():
    x = torch.ones(12_800, 2048, device="cuda")
    rows = [{0: torch.export.Dim("rows")}]
    net = opbridge.compile(lambda x: x.cumsum(1).amax(), x[:10], rows, cuda_graph=True)
    before = reserved_after_emptying()
    for count in range(2000, len(x), 200):
        assert [net(x[:count]).item() for _ in range(3)] == [2048] * 3
    assert reserved_after_emptying() - before <= 16 * (x.nbytes + 4 * MIB)


@in_a_process("expandable_segments:True")
def a_pool_is_not_unmapped_under_a_replay_that_is_still_queued():
    x = torch.ones(2048, 2048, device="cuda")
    net = opbridge.compile(running_total, x, cuda_graph=True)
    # Held, since unmapping any of these would make the allocator wait for the stream anyway.
    held = [net(x) for _ in range(4)]
    reserved_after_emptying()
    held.pop()
    torch.cuda._sleep(3_000_000_000)
    y = net(x)
    del net
    reserved_after_emptying()
    assert torch.equal(y, held[0])


@in_a_process()
def a_capture_outlives_the_users_pool_that_it_was_made_in():
    x = torch.ones(1024, 1024, device="cuda")
    net, pool = opbridge.compile(running_total, x, cuda_graph=True), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        for _ in range(3):
            net(x.clone())
    del pool
    reserved_after_emptying()
    neighbours = [torch.zeros_like(x) for _ in range(8)]
    assert torch.equal(net(x), running_total(x))
    assert not any(each.any() for each in neighbours)


def use_an_op_and_a_graph():
    x = torch.ones(100, 100, device="cuda")
    assert torch.equal(ops.vadd(x, x), x + x)
    y = opbridge.compile(lambda x: running_total(x @ x), x)(x)
    assert torch.equal(y, running_total(x @ x))
    return y


@in_a_process("backend:cudaMallocAsync")
def the_asynchronous_allocator():
    use_an_op_and_a_graph().record_stream(torch.cuda.Stream())


ALLOCATOR = """
#include <cuda_runtime.h>
extern "C" void* take(size_t bytes, int, cudaStream_t) {
  void* data = nullptr;
  cudaMalloc(&data, bytes);
  return data;
}
extern "C" void give_back(void* data, size_t, int, cudaStream_t) { cudaFree(data); }
"""


@in_a_process()
def an_allocator_of_the_users_own():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "own.cu"), Path(folder, "own.so")
        source.write_text(ALLOCATOR)
        subprocess.run(["nvcc", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True)
        allocator = torch.cuda.CUDAPluggableAllocator(str(library), "take", "give_back")
        torch.cuda.change_current_allocator(allocator)
    use_an_op_and_a_graph()


@in_a_process()
def the_first_calls_are_made_within_a_users_capture():
    x = torch.ones(4, 4, device="cuda")
    net, graph = opbridge.compile(lambda x: x.amax(0) + 1, x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = net(ops.vadd(x, x))
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [7] * 4


@in_a_process()
def threads_that_are_new_to_cuda():
    x = torch.ones(4, 4, device="cuda")
    net = opbridge.compile(lambda x: x * 2, x, cuda_graph=True)
    for work in [net, net, net, lambda x: ops.vadd(x, x)]:
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(work, x).result(), x + x)


@in_a_process()
def the_process_ends_while_captures_live():
    global kept
    kept = torch.compile(
        torch.nn.Linear(300, 300).cuda(), backend="opbridge", mode="reduce-overhead"
    )
    for _ in range(4):
        kept(torch.ones(300, 300, device="cuda")).sum().backward()
    assert kept.bias.grad.tolist() == [1200] * 300


@in_a_process()
def a_collective_ends_before_its_result_is_read():
    collectives = torch.ops._c10d_functional
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

    @torch.compile(backend="opbridge", fullgraph=True)
    def gathered(x, group):
        return collectives.wait_tensor(collectives.all_gather_into_tensor(x * 2, 1, group)) + 1

    for value in range(5):
        y = gathered(torch.full([2**25], float(value), device="cuda"), dist.group.WORLD.group_name)
        assert [*map(float, y.aminmax())] == [2 * value + 1] * 2
    assert torch._C._distributed_c10d._get_work_registry_size() == 0
    dist.destroy_process_group()


@in_a_process(gpus=2)
def work_on_the_second_gpu_makes_no_context_on_the_first():
    x = torch.ones(4, device="cuda:1")
    assert ops.vadd(x, x).tolist() == [2] * 4
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    state_of = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    assert state_of(0, ctypes.byref(flags), ctypes.byref(is_active)) == 0
    assert not is_active


@pytest.mark.parametrize("name", PROGRAMS)
def test_in_a_process(name, gpu):
    _, settings, gpus = PROGRAMS[name]
    if torch.cuda.device_count() < gpus:
        pytest.skip("needs two GPUs")
    environment = os.environ | settings | {"NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, name]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stdout + ended.stderr


if __name__ == "__main__":
    PROGRAMS[sys.argv[1]][0]()
