"""Compiled graphs on a GPU. tests/compiler runs the op table and the random graphs there too."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opbridge
from support import needs_cuda, run_python
from support.compiler import compile_traced, steps, trace
from support.cuda_emulator import check_cuda_kernels, needs_nvrtc

#: Each reaches another way of sharing the work among threads.
TILINGS = {
    "items with a tail": (lambda x: x.exp() + 1, [1027]),
    "misaligned items": (lambda x: x[1:].exp() * x[:-1], [1025]),
    "broadcast and transposed": (lambda x: x.T * x[:, :1].T + x[0][:, None], [12, 40]),
    "rows within a warp": (lambda x: x.softmax(-1), [37, 7]),
    "held rows": (lambda x: F.layer_norm(x, [2056]), [3, 2056]),
    "long rows": (lambda x: (x.log_softmax(-1), x.amin(-1)), [2, 9001]),
    "columns": (lambda x: x - x.mean(0), [70, 45]),
    "a split total": (lambda x: (x.sum(), x * 2), [70_001]),
    "split columns": (lambda x: x.amax(0), [4100, 3]),
    "split sweeps": (
        lambda x: (*torch.var_mean(x, (0, 2)), x / x.amax((0, 2), True)),
        [5, 2, 3501],
    ),
    "a small matmul": (lambda x: (x @ x.T).tanh() + (x.T @ x).sum(), [6, 20]),
}


def assert_near(got, wanted, label=""):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-3, msg=lambda m: f"{label}: {m}")


def every_tiling(*inputs):
    return [function(x) for (function, _), x in zip(TILINGS.values(), inputs, strict=True)]


@needs_nvrtc
@pytest.mark.parametrize("symbolic", [False, True])
def test_every_tiling_on_the_cpu(symbolic):
    inputs = [torch.randn(shape) for _, shape in TILINGS.values()]
    traced = trace(every_tiling, *inputs, symbolic=symbolic)
    kernels = check_cuda_kernels(traced, inputs, assert_near)
    assert any(kernel["shares"] > 1 for kernel in kernels)


def mlp():
    layers = nn.Linear(24, 300), nn.LayerNorm(300), nn.GELU(), nn.Linear(300, 5), nn.Softmax(-1)
    return nn.Sequential(*layers).cuda()


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


@pytest.fixture(params=[False, True], ids=["plain", "cuda_graph"])
def cuda_graph(request):
    yield request.param
    torch.compiler.reset()


@needs_cuda
class TestOnAGpu:
    @pytest.mark.parametrize("symbolic", [False, True])
    def test_every_tiling(self, symbolic):
        inputs = [randn(*shape) for _, shape in TILINGS.values()]
        net = compile_traced(trace(every_tiling, *inputs, symbolic=symbolic))
        assert_near(net(*inputs), every_tiling(*inputs))

    @pytest.mark.parametrize("freeze", [False, True])
    def test_shapes_inputs_and_weights_may_change(self, cuda_graph, freeze):
        model = mlp().requires_grad_(False)
        shapes = [{0: torch.export.Dim("batch")}]
        net = opbridge.compile(model, randn(4, 24), shapes, freeze, cuda_graph=cuda_graph)
        assert steps(net).count("aten::addmm") == 2
        inputs = [randn(rows, 24) for rows in [4, 0, 1, 500] * 4]
        assert_near([net(x) for x in inputs], [model(x) for x in inputs])
        model[0].weight.data.neg_()
        assert torch.allclose(net(inputs[0]), model(inputs[0]), atol=1e-4) != freeze

    def test_a_side_stream_behind_a_slow_producer(self, cuda_graph):
        model, x, values = mlp().requires_grad_(False), randn(4, 24), randn(4, 24)
        net = opbridge.compile(model, x, cuda_graph=cuda_graph)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                net(x)
            torch.cuda._sleep(200_000_000)
            y = net(x.copy_(values))
        torch.cuda.synchronize()
        assert_near(y, model(values))

    def test_two_streams_on_one_graph(self, cuda_graph):
        model, inputs = mlp().requires_grad_(False), randn(2, 20, 2048, 24)
        net = opbridge.compile(model, inputs[0, 0], cuda_graph=cuda_graph)
        torch.cuda.synchronize()

        def work(batches):
            with torch.cuda.stream(torch.cuda.Stream()):
                return torch.stack([net(x) for x in batches])

        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(work, inputs))
        torch.cuda.synchronize()
        assert_near(torch.stack(results), model(inputs))

    def test_a_users_own_capture(self, cuda_graph):
        model, x = mlp().requires_grad_(False), randn(4, 24)
        net, graph = opbridge.compile(model, x, cuda_graph=cuda_graph), torch.cuda.CUDAGraph()
        net(x)
        with torch.cuda.graph(graph):
            y = net(x)
        x.normal_()
        graph.replay()
        assert_near(y, model(x))

    def test_a_capture_outlives_an_emptied_cache(self):
        model, x = mlp().requires_grad_(False), randn(64, 24)
        net = opbridge.compile(model, x, cuda_graph=True)
        for _ in range(3):
            net(x)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        others = [torch.ones(2**n, device="cuda") for n in range(8, 25)]
        assert_near(net(x.normal_()), model(x))
        assert all(bool((other == 1).all()) for other in others)

    @pytest.mark.parametrize(
        ("function", "node"),
        [
            (lambda x: x + torch.rand_like(x), "rand_like"),
            (lambda x: torch.linalg.eigvalsh(x + x.T), "eigh"),
            (lambda x: x.nonzero().sum(), "nonzero"),
        ],
    )
    def test_a_node_that_cannot_be_captured_is_named_and_harms_nothing(self, function, node):
        x = randn(4, 4)

        def compile_and_warm_up():
            net = opbridge.compile(function, x, cuda_graph=True)
            return net(x), net(x)

        with pytest.raises(RuntimeError, match=f"node '[^']*{node}[^']*' cannot be captured"):
            compile_and_warm_up()
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        net = opbridge.compile(lambda x: x.exp(), x, cuda_graph=True)
        assert_near([net(x.normal_()) - x.exp() for _ in range(3)], [torch.zeros_like(x)] * 3)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_training_a_transformer_through_the_backend(self, cuda_graph, dtype):
        layer = nn.TransformerEncoderLayer(64, 2, 160, 0.0, "gelu", batch_first=True)
        models = [layer.to("cuda", dtype), copy.deepcopy(layer)]
        compiled = torch.compile(layer, backend="opbridge", options={"cuda_graph": cuda_graph})
        tolerance = 1e-3 if dtype is torch.float32 else 0.1
        for _ in range(5):
            x, weights = randn(2, 4, 32, 64, dtype=dtype)
            gradients = [
                torch.autograd.grad((run(x) * weights).sum() / 10, list(model.parameters()))
                for run, model in zip([compiled, models[1]], models, strict=True)
            ]
            torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)
            for model in models:
                model.linear1.weight.data.mul_(1.1)

    def test_a_convolutional_net_and_attention_are_one_graph(self, cuda_graph):
        class Net(nn.Sequential):
            def forward(self, x):
                heads = super().forward(x).flatten(2)[:, None].half()
                return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

        model = Net(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU())
        model, x = model.cuda().eval().requires_grad_(False), randn(2, 3, 12, 12)
        net = opbridge.compile(model, x, cuda_graph=cuda_graph)
        assert isinstance(net, opbridge.GraphModule)
        for _ in range(3):
            torch.testing.assert_close(net(x.normal_()), model(x), rtol=1e-2, atol=1e-2)

    def test_a_dense_layer_takes_its_gelu_along(self, cuda_graph):
        model = nn.Sequential(nn.Linear(256, 64), nn.GELU("tanh")).cuda().half()
        x = randn(2, 8, 256, dtype=torch.float16)
        x[0, 0, 0] = torch.nan
        net = opbridge.compile(model.requires_grad_(False), x, cuda_graph=cuda_graph)
        assert "offloaded cublaslt.dense_bias_gelu" in net.explain()
        for _ in range(3):
            torch.testing.assert_close(net(x), model(x), rtol=2e-3, atol=2e-3, equal_nan=True)

    def test_sizes_and_cpu_tensors_beside_the_gpus(self, cuda_graph):
        def function(x, n, scale):
            return (x * n).softmax(0) * scale.exp() + 1

        options = {"cuda_graph": cuda_graph}
        compiled = torch.compile(function, backend="opbridge", dynamic=True, options=options)
        for n in [3, 3, 3, 4, 4, 4]:
            arguments = randn(9), n, torch.randn([])
            assert_near(compiled(*arguments), function(*arguments))

    def test_a_bundle_holds_the_kernels_and_constants(self, tmp_path):
        model, x = mlp().requires_grad_(False), torch.ones(2, 24, device="cuda")
        net = opbridge.compile(model, x, freeze=True, cuda_graph=True)
        net.save(tmp_path / "net.opb")
        assert_near(pickle.loads(pickle.dumps(net))(x), model(x))
        code = """
            import opbridge, torch
            print(opbridge.load_graph("net.opb")(torch.ones(2, 24, device="cuda"))[0, 0].item())
        """
        printed = run_python(code, cwd=tmp_path, OPBRIDGE_CACHE_DIR=tmp_path / "cache")
        assert float(printed) == net(x)[0, 0]
        assert not (tmp_path / "cache").exists(), "nothing was compiled"

    def test_more_than_2_to_the_31_elements(self):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 30e9:
            pytest.skip("needs 30 GB of GPU memory")

        def function(x):
            return x + 1, (x * x[0]).amax(1), x.amax(0), x.amax(), x.T[::2] + 1

        x = torch.zeros(2**19 + 1, 4096, dtype=torch.uint8, device="cuda")
        x[0], x[-1, -2] = 1, 9
        for symbolic in (False, True):
            got = compile_traced(trace(function, x, symbolic=symbolic))(x)
            assert all(map(torch.equal, got, function(x)))
