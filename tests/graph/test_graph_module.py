"""A loaded graph as an nn.Module."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opbridge
from support import run_python
from support.graphs import Graph, scaling_graph, write_files

ONES = torch.ones(3)
SCALED = [20, 40, 60]


@pytest.fixture
def load(tmp_path):
    return lambda *parts: opbridge.load_graph(**write_files(tmp_path, *parts))


@pytest.fixture
def net(load):
    yield load(*scaling_graph())
    torch.compiler.reset()


@pytest.fixture
def add_one(load):
    def build(shape):
        graph = Graph()
        return load(graph.json(graph.call("add_one", graph.argument("x", shape))))

    return build


class Outer(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x=x.abs()) + 1


def test_takes_inputs_by_position_or_name(load):
    net = load(scaling_graph(["args", "in:b.0"])[0])
    a, b = torch.tensor([1.0, 2, 3]), torch.full([3], 10.0)
    assert net(ONES, a, b).tolist() == SCALED
    assert net(ONES, **{"in:b.0": b, "args": a}).tolist() == SCALED
    assert not net.state_dict()


def test_a_plain_call_skips_the_dispatcher(net):
    with torch.profiler.profile() as plain:
        net(ONES)
        net(x=ONES)
    with torch.profiler.profile() as with_gradient:
        net(torch.ones(3, requires_grad=True))
    assert [event.name for event in plain.events()] == ["parallel_double", *["multiply"] * 2] * 2
    assert "opbridge::run_graph" in [event.name for event in with_gradient.events()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net(), "neither the call nor a params file gives 'x'"),
        (lambda net: net(y=ONES), "no input 'y'. Its inputs are: 'x'"),
        (lambda net: net(ONES, ONES), "it got 2 inputs"),
        (lambda net: net(ONES, x=ONES), "'x' is given twice"),
        (lambda net: net([1, 2, 3]), "'x' is a list, not a tensor"),
        (lambda net: net(ONES.int()), r"input 'x' is int32\[3\], but .* float32\[3\]"),
        (lambda net: net(ONES[None]), r"input 'x' is float32\[1, 3\]"),
        (lambda net: net(ONES[:2]), r"input 'x' is float32\[2\]"),
        (lambda net: net(ONES.to("meta")), "input 'x' is on meta"),
        (lambda net: net(ONES.to_sparse()), "input 'x' is not a dense tensor"),
        (lambda net: net.double()(ONES), "weight 'layer.0.weight' is float64"),
        (lambda net: net.to("meta")(ONES), "weight 'layer.0.weight' is on meta"),
        (lambda net: net(-ONES), "node 'parallel_double' failed: x is negative"),
    ],
)
def test_a_bad_call_names_the_cause(net, call, message):
    with pytest.raises((TypeError, RuntimeError), match=f"graph.json: .*{message}"):
        call(net)


def test_a_weight_that_the_params_lack_is_named(load):
    text, weights = scaling_graph()
    del weights["gain"]
    with pytest.raises(TypeError, match="gives 'gain'"):
        load(text, weights)(ONES)


def test_reads_strided_offset_and_negated_inputs(add_one):
    transposed = torch.arange(6.0).view(2, 3).T
    assert add_one([3, 2])(transposed).tolist() == [[1, 4], [2, 5], [3, 6]]
    assert add_one([64])(torch.arange(65.0)[1:]).tolist() == list(range(2, 66))
    assert add_one([1, 3])(ONES.as_strided([1, 3], [500, 1])).tolist() == [[2, 2, 2]]
    assert add_one([3])(torch._neg_view(ONES)).tolist() == [0, 0, 0]
    assert add_one([])(torch.tensor(4.0)).tolist() == 5
    assert add_one([0, 5])(torch.ones(0, 5)).shape == (0, 5)


def test_outputs_are_fresh_even_if_they_repeat_or_are_inputs(load):
    graph = Graph()
    x = graph.argument("x", [4])
    y = graph.call("add_one", x)
    net = load(graph.json(x, graph.reshape(x, [2, 2]), y, y))
    inputs = torch.zeros(4), torch.full([4], 10.0)

    results = [net(x) for x in inputs]

    for x, outputs in zip(inputs, results, strict=True):
        torch.testing.assert_close(outputs, (x, x.view(2, 2), x + 1, x + 1))
    assert len({tensor.data_ptr() for tensor in (*inputs, *results[0], *results[1])}) == 10


def test_an_output_is_an_ordinary_tensor(net):
    y = net(ONES)
    del net
    assert y.resize_(100)[:3].tolist() == SCALED
    assert y.share_memory_()[:3].tolist() == SCALED


def test_threads_get_their_own_answers(net):
    def work(fill):
        return all(net(ONES * fill).tolist() == [fill * n for n in SCALED] for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_state_dict_holds_the_params_under_their_own_names(net):
    state = {name: tensor.tolist() for name, tensor in net.state_dict().items()}
    assert state == {"layer.0.weight": [1, 2, 3], "gain": [10, 10, 10]}


@pytest.mark.parametrize("names", [("forward", "save"), ("a", "a.b"), ("", "x..y"), ("é:0", "1")])
def test_weights_may_have_any_name(load, names):
    net = load(*scaling_graph(names))
    assert set(net.state_dict()) == set(names)
    net.load_state_dict({name: 2 * tensor for name, tensor in net.state_dict().items()})
    for x in (ONES, torch.ones(3, requires_grad=True)):
        assert net(x).tolist() == [80, 160, 240]


def take_optimizer_step(net):
    weight = net.get_parameter("layer.0.weight")
    weight.grad = -weight.clone()
    torch.optim.SGD(net.parameters(), lr=1).step()


def replace_submodule(net):
    net.layer = nn.Sequential(nn.Module())
    net.layer[0].register_buffer("weight", torch.tensor([2.0, 4, 6]))


def doubled(net):
    return net.state_dict() | {"layer.0.weight": torch.arange(1.0, 8)[1::2]}


@pytest.mark.parametrize(
    "change",
    [
        take_optimizer_step,
        replace_submodule,
        lambda net: net.load_state_dict(doubled(net)),
        lambda net: net.load_state_dict(doubled(net), assign=True),
        lambda net: net.gain.data.mul_(2),
        lambda net: setattr(net.gain, "data", net.gain * 2),
        lambda net: setattr(net, "gain", nn.Parameter(net.gain * 2)),
        lambda net: nn.utils.parametrize.register_parametrization(
            net, "gain", nn.Threshold(99, 20)
        ),
    ],
)
def test_the_next_call_sees_new_weights(net, change):
    assert net(ONES).tolist() == SCALED
    change(net)
    assert net(ONES).tolist() == [40, 80, 120]


def test_functional_call_and_hooks(net):
    assert torch.func.functional_call(net, {"gain": ONES}, ONES).tolist() == [2, 4, 6]
    net.register_forward_hook(lambda module, inputs, output: -output)
    assert (-net(ONES)).tolist() == SCALED


def test_a_deep_copy_has_its_own_weights(net):
    twin = copy.deepcopy(net)
    twin.gain.zero_()
    assert (twin(ONES).tolist(), net(ONES).tolist()) == ([0, 0, 0], SCALED)


def test_is_freed_without_the_cycle_collector(load):
    net = load(*scaling_graph(size=17))
    net(torch.ones(17))
    digest, alive = net._digest, weakref.ref(net)
    del net
    assert alive() is None
    with pytest.raises(RuntimeError, match="call load_graph on the graph's file first"):
        torch.ops.opbridge.run_graph(digest, [ONES])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_inside_a_model_with_live_weights(net, backend):
    compiled = torch.compile(Outer(net), fullgraph=True, backend=backend, dynamic=True)
    assert compiled(-ONES).tolist() == [21, 41, 61]
    net.gain.data.mul_(2)
    assert compiled(-ONES).tolist() == [41, 81, 121]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_outlives_the_module(load, strict):
    size = 5 + strict
    net = load(*scaling_graph(size=size))
    x = torch.rand(size)
    expected = net(x) + 1
    program = torch.export.export(Outer(net), (x,), strict=strict)
    del net
    gc.collect()
    assert torch.equal(program.module()(x), expected)


def test_pickles_bundles_and_exported_programs_work_in_a_fresh_process(net, tmp_path):
    net.gain.data.mul_(2)
    net.save(tmp_path / "net.opb")
    (tmp_path / "net.pickle").write_bytes(pickle.dumps(net))
    torch.export.save(torch.export.export(Outer(net), (ONES,)), tmp_path / "net.pt2")
    printed = run_python(
        """
        import pickle, sys, torch
        x = torch.ones(3)
        torch.ops.load_library(sys.argv[1])
        graph, weights = torch.ops.opbridge.load_graph("net.opb")
        print(torch.ops.opbridge.run_graph(graph, [x, *weights.values()])[0].tolist())
        print(torch.export.load("net.pt2").module()(x).tolist(), "opbridge" in sys.modules)
        print(pickle.load(open("net.pickle", "rb"))(x).tolist())
        """,
        opbridge.plugin_path(),
        cwd=tmp_path,
    )
    assert printed.splitlines() == [
        "[40.0, 80.0, 120.0]",
        "[41.0, 81.0, 121.0] False",
        "[40.0, 80.0, 120.0]",
    ]


def test_modes_subclasses_vmap_and_fx_reach_the_op(net):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    class Marked(torch.Tensor):
        pass

    seen = []
    with Log():
        assert net(ONES).tolist() == SCALED
    assert seen == [torch.ops.opbridge.run_graph.default]
    assert type(net(ONES.as_subclass(Marked))) is Marked
    batch = torch.rand(3, 4)
    assert torch.equal(torch.vmap(net, 1)(batch), torch.stack([net(x) for x in batch.T]))
    assert torch.fx.symbolic_trace(Outer(net))(ONES).tolist() == [21, 41, 61]
    with torch.inference_mode():
        assert net(torch.ones(3)).tolist() == SCALED


def test_the_op_passes_opcheck(net):
    torch.library.opcheck(torch.ops.opbridge.run_graph, (net._digest, [ONES, *net._weights()]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_raises_and_is_never_dropped(net, compiled):
    def loss(x):
        return (net(x) + x).sum()

    run = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    total = run(torch.ones(3, requires_grad=True))
    with pytest.raises(RuntimeError, match="a derivative is needed for 'x'"):
        total.backward()


def test_other_derivatives_raise_too(net):
    with pytest.raises(RuntimeError, match="a derivative is needed for 'x'"):
        torch.func.jvp(net, (ONES,), (ONES,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="derivative"):
        net(torch.autograd.forward_ad.make_dual(ONES, ONES))
    net.gain.requires_grad_()
    with pytest.raises(RuntimeError, match="a derivative is needed for 'gain'"):
        net(ONES).sum().backward()


def test_a_frozen_graph_can_feed_a_trained_layer(net):
    head = nn.Linear(3, 1)
    head(net(ONES)).backward()
    assert head.weight.grad.tolist() == [SCALED]


def test_profile_gives_times_values_and_the_first_nan(load):
    graph = Graph()
    x = graph.call("add_one", graph.argument("x", [2]))
    negated, positive = graph.call("negate_and_test", x, dtypes=["float32", "uint1"])
    product = graph.call("multiply", negated, graph.argument("w", [2]), pool=1)
    net = load(graph.json(graph.call("add_one", product), positive))
    x = torch.tensor([-1.0, 2])

    clean = net.profile(x, x)
    faulty = net.profile(x, w=torch.tensor([torch.inf, 1]), keep_values=True)

    assert [node.name for node in clean.nodes] == [
        "add_one",
        "negate_and_test",
        "multiply",
        "add_one",
    ]
    assert clean.first_nan is None
    assert all(node.seconds > 0 and not node.values for node in clean.nodes)
    assert faulty.nodes[0].values[0].tolist() == [0, 3], "a later node reuses this pool"
    assert [value.tolist() for value in faulty.nodes[1].values] == [[0, -3], [False, True]]
    assert faulty.first_nan is faulty.nodes[2]
    assert "multiply  <- first NaN" in str(faulty)
    assert "negate_and_test -> float32[2], bool[2]" in net.explain()


def test_a_subclass_can_restructure_inputs_and_outputs(net):
    class Structured(opbridge.GraphModule):
        def _flat_inputs(self, args, kwargs):
            return [args[0]["value"]]

        def forward(self, record):
            return {"result": super().forward(*self._flat_inputs([record], {}))}

    structured = Structured(net._graph, [ONES, ONES])
    assert structured({"value": ONES})["result"].tolist() == [2, 2, 2]
    assert len(structured.profile({"value": ONES}).nodes) == 3
