"""Graphs on a GPU, with TVM's kind of device code. The same logic runs without one in cuda_test."""

import copy
import functools
import pickle
import shutil
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import opbridge
from support import ROOT, built_module, fresh_namespace, needs_cuda
from support.graphs import PACKED, Graph, blob_bytes, sized, u64, write_files

CPU, GPU = 1, 2
FORMS = ["ptx", "cubin", "fatbin"]


def device_code(form: str) -> bytes:
    if shutil.which("nvcc") is None:
        pytest.skip("no nvcc")
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (8, 0)
    command = ["nvcc", f"-{form}", "-arch=sm_{}{}".format(*capability)]
    spills = "-Xptxas=--warn-on-spills,--warning-as-error"
    # Not a pipe: nvcc reads its PTX back to check it, and would wait for ever.
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, f"scale.{form}")
        subprocess.run([*command, spills, ROOT / "tests/cuda/scale.cu", "-o", image], check=True)
        return image.read_bytes()


@functools.cache
def cuda_record(form):
    types = b"".join(struct.pack("<BBH", *kind, 1) for kind in [(3, 64), (3, 64), (2, 32), (0, 32)])
    tags = u64(3) + b"".join(
        map(sized, [b"blockIdx.x", b"threadIdx.y", b"tir.use_dyn_shared_memory"])
    )
    function = sized(b"scale") + sized(b"") + u64(4) + types + tags
    kind = b"ptx" if form == "ptx" else b"cubin"
    return sized(b"cuda") + sized(kind) + u64(1) + function + sized(device_code(form))


@pytest.fixture
def export(tmp_path):
    def build(text, weights=None, form="ptx"):
        (tmp_path / "blob").write_bytes(blob_bytes(text, weights or {}, cuda_record(form)))
        return built_module.__wrapped__(PACKED, f'-DBLOB="{tmp_path / "blob"}"')

    return build


def two_outputs(size=1000):
    """(9 * x, 3 * w), with no word on devices, as TVM wrote until 0.8."""
    graph = Graph()
    y = graph.call("cuda_triple", graph.call("cuda_triple", graph.argument("x", [size])))
    text = graph.json(y, graph.call("cuda_triple", graph.argument("w", [size])))
    return text, {"w": torch.ones(size)}


def across_devices():
    """3 * (x + 1) + 1 on the CPU, and 3 * (x + 1) on the GPU."""
    graph = Graph()
    y = graph.call("add_one", graph.argument("x", [4]))
    y = graph.call("cuda_triple", graph.call("__copy", y))
    z = graph.call("add_one", graph.call("__copy", y))
    return graph.json(z, y, devices=[CPU, CPU, GPU, GPU, CPU, CPU])


@pytest.fixture(params=[False, True], ids=["plain", "cuda_graph"])
def net(request, export):
    return opbridge.load_graph(export(*two_outputs()), cuda_graph=request.param)


def values(fill, size=1000):
    return torch.full([size], float(fill), device="cuda")


def is_all(tensor, value):
    return bool((tensor == value).all())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("form", FORMS)
def test_with_no_gpu_the_file_is_named(export, form):
    with pytest.raises(RuntimeError, match=r"\.so: it was built for CUDA, but PyTorch sees no GPU"):
        opbridge.load_graph(export(*two_outputs(), form=form))


def test_a_graph_for_the_cpu_cannot_be_a_cuda_graph(tmp_path):
    graph = Graph()
    files = write_files(tmp_path, graph.json(graph.call("add_one", graph.argument("x", [1]))))
    with pytest.raises(RuntimeError, match="it runs on the CPU, so it cannot be a CUDA graph"):
        opbridge.load_graph(**files, cuda_graph=True)


@needs_cuda
class TestOnAGpu:
    @pytest.mark.parametrize("form", FORMS)
    def test_each_form_of_code_in_a_graph_and_as_an_op(self, export, form):
        library = export(*two_outputs(), form=form)
        x = torch.arange(1001.0, device="cuda")[1:]
        assert torch.equal(opbridge.load_graph(library)(x)[0], 9 * x)
        ops = {"triple": "(x: float32[...]) -> (y: float32[...])"}
        lib = opbridge.load(library, namespace=fresh_namespace(), ops=ops)
        assert torch.equal(lib.triple(x), 3 * x)

    def test_new_inputs_and_weights_are_seen_and_outputs_are_kept(self, net):
        x = values(0)
        results = [net(x.fill_(n))[0] for n in range(4)]
        inputs = [values(n) for n in range(4, 9)]
        results += [net(x)[0] for x in inputs]
        assert all(is_all(y, 9 * n) for n, y in enumerate(results))
        net.w.data.fill_(2)
        assert is_all(net(x)[1], 6)
        net.load_state_dict({"w": values(5)}, assign=True)
        assert all(is_all(net(x)[1], 15) for _ in range(4))

    def test_a_side_stream_behind_a_slow_producer(self, net):
        x = values(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(4):
                net(x)
            torch.cuda._sleep(200_000_000)
            y, _ = net(x.fill_(7))
        torch.cuda.synchronize()
        assert is_all(y, 63)

    @pytest.mark.parametrize("cuda_graph", [False, True])
    def test_threads_on_their_own_streams_and_on_a_shared_one(self, export, cuda_graph):
        net = opbridge.load_graph(export(*two_outputs(2**20)), cuda_graph=cuda_graph)
        streams = [torch.cuda.Stream(), torch.cuda.Stream(), None, None]
        torch.cuda.synchronize()

        def work(number):
            with torch.cuda.stream(streams[number]):
                results = [net(values(100 * number + n, 2**20))[0] for n in range(20)]
                return all(is_all(y, 9 * (100 * number + n)) for n, y in enumerate(results))

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))

    def test_a_users_own_capture(self, net):
        x, graph = values(0), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y, _ = net(x)
        del net
        x.fill_(7)
        graph.replay()
        assert is_all(y, 63)

    def test_all_memory_goes_back_to_the_caching_allocator(self, export):
        x = values(1)
        before = torch.cuda.memory_allocated()
        net = opbridge.load_graph(export(*two_outputs()), cuda_graph=True)
        for _ in range(4):
            net(x.clone())
        del net
        assert torch.cuda.memory_allocated() == before

    def test_an_empty_graph(self, export):
        net = opbridge.load_graph(export(*two_outputs(0)), cuda_graph=True)
        assert [net(values(0, 0))[0].shape for _ in range(4)] == [(0,)] * 4

    def test_copies_pickles_bundles_and_tracing(self, net, tmp_path):
        net.save(tmp_path / "net.opb")
        twins = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
        twins += [
            opbridge.load_graph(tmp_path / "net.opb"),
            torch.compile(net, backend="aot_eager", fullgraph=True),
        ]
        assert all(is_all(twin(values(2))[0], 18) for twin in twins for _ in range(3))

    def test_profile_times_the_device_and_finds_a_nan(self, export):
        report = opbridge.load_graph(export(*two_outputs(2**26))).profile(values("nan", 2**26))
        assert report.first_nan is report.nodes[0]
        assert all(node.seconds > 1e-4 for node in report.nodes), "no GPU moves 1 GB faster"

    def test_an_argument_on_the_cpu_is_named(self, net):
        with pytest.raises(
            RuntimeError, match="input 'x' is on cpu, but the graph takes it on cuda"
        ):
            net(torch.ones(1000))

    def test_a_graph_across_devices(self, export):
        library = export(across_devices())
        z, y = opbridge.load_graph(library)(torch.arange(4.0))
        assert (z.tolist(), z.is_cuda, y.tolist(), y.is_cuda) == (
            [4, 7, 10, 13],
            False,
            [3, 6, 9, 12],
            True,
        )
        with pytest.raises(RuntimeError, match="node 'add_one' cannot be captured"):
            opbridge.load_graph(library, cuda_graph=True)(torch.arange(4.0))
        with pytest.raises(Exception, match="cannot be traced"):
            torch.export.export(opbridge.load_graph(library), (torch.arange(4.0),))

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_another_gpu(self, net):
        y, _ = net.to("cuda:1")(values(2).to("cuda:1"))
        assert (is_all(y, 18), y.device.index, torch.cuda.current_device()) == (True, 1, 0)
