"""opbridge's own ops, as steps that call their kernels on the graph's memory."""

import pytest
import torch

import opbridge
from support.compiler import arena

SOURCE = """
#include <opbridge/kernel.h>
using opbridge::In, opbridge::Out;
void shift(In<float, 1> x, double by, Out<float, 1> y, Out<float, 1> spare) {
  if (reinterpret_cast<uintptr_t>(&x[0]) %% 64 != 0) throw std::runtime_error("not aligned");
  if (x[0] < -99) throw std::runtime_error("too low");
  for (int64_t i = 0; i < x.numel(); ++i) spare[i] = y[i] = x[i] + by + %d;
}
OPBRIDGE_EXPORT(shift, "(x: T[N], by: float) -> (y: T[N], spare: T[%s])");
void count(In<float, 1> x, Out<float, 1> y) { y[0] += x.numel(); }
OPBRIDGE_EXPORT(count, "(x: T[N]) -> (y: zeros T[1])");
"""


@pytest.fixture
def load(tmp_path, request):
    def build(addend=0, spare="N"):
        (tmp_path / "shift.cpp").write_text("#include <stdexcept>" + SOURCE % (addend, spare))
        return opbridge.load_source(tmp_path / "shift.cpp", namespace=request.node.name)

    return build


def test_results_lie_in_the_arena_and_no_dispatcher_is_called(load):
    lib, x = load(), torch.arange(16.0)
    net = opbridge.compile(lambda x: lib.shift(lib.shift(x, 1.0)[0], 2.0)[0], x)
    assert arena(net)[0] == x.nbytes
    for _ in range(2):
        with torch.profiler.profile() as profile:
            result = net(x)
        assert torch.equal(result, x + 3)
    assert [event.name for event in profile.events()] == ["shift", "shift_1"]


def test_the_layout_rules_are_those_of_an_eager_call(load):
    lib, memory = load(), torch.arange(40.0)
    plain = opbridge.compile(lambda x: lib.shift(x, 1.0)[0] + lib.count(x * 2), memory[:16])
    for x in memory[:16], memory[:16], memory[1:17], memory[16:32]:
        assert torch.equal(plain(x), x + 17)
    strided = opbridge.compile(lambda x: lib.shift(x.exp()[1::3], 1.0)[1], memory)
    for x in memory, -memory:
        torch.testing.assert_close(strided(x), x.exp()[1::3] + 1)
    with pytest.raises(RuntimeError, match=r"shift: the kernel failed: too low"):
        plain(memory[:16] - 100)


def test_a_reload_reaches_a_graph_that_has_run(load):
    lib, x = load(), torch.zeros(4)
    net = opbridge.compile(lambda x: lib.shift(x, 1.0), x)
    assert [net(x)[0][0] for _ in range(2)] == [1, 1]
    load(addend=5)
    assert [net(x)[0][0] for _ in range(2)] == [6, 6]
    load(spare="2 * N")
    with pytest.raises(RuntimeError, match=r"'spare' is no longer.*Compile the graph again"):
        net(x)
