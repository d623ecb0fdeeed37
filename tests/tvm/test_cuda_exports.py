"""Libraries that a real TVM exported for CUDA give its results for the CPU, up to rounding."""

import pytest
import torch

import opbridge
from support import fresh_namespace, needs_cuda
from support.exports import exported, recorded
from support.graphs import as_list

pytestmark = needs_cuda


def check(net, name, device="cuda"):
    inputs, expected = recorded(name)
    for _ in range(4):
        outputs = as_list(net(**{key: x.to(device) for key, x in inputs.items()}))
        torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("name", ["cuda_convnet", "cuda_ptx"])
def test_an_export_and_its_bundle(name, cuda_graph, tmp_path):
    net = opbridge.load_graph(exported(name), cuda_graph=cuda_graph)
    check(net, name)
    net.save(tmp_path / "net.opb")
    check(opbridge.load_graph(tmp_path / "net.opb", cuda_graph=cuda_graph), name)


def test_an_export_across_devices():
    check(opbridge.load_graph(exported("cuda_mixed")), "cuda_mixed", device="cpu")


def test_a_single_kernel_with_a_scalar_and_any_length():
    ops = {"axpy": "(x: float32[N], y: float32[N], a: float) -> (z: float32[N])"}
    lib = opbridge.load(exported("cuda_kernel"), namespace=fresh_namespace(), ops=ops)
    for length in (0, 1, 1000):
        x, y = torch.randn(2, length, device="cuda")
        torch.testing.assert_close(lib.axpy(x, y, 0.5), 0.5 * x + y)
