"""torch.compile(backend="opbridge")."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import llama
from support import run_python


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    counters.clear()


def backend(model, **settings):
    return torch.compile(model, backend="opbridge", **settings)


def assert_trains_alike(model, batches, **settings):
    twin = copy.deepcopy(model)
    compiled = backend(model, **settings)
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (model, twin)]
    for x in batches:
        losses = [compiled(x).square().mean(), twin(x).square().mean()]
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


def test_it_is_found_without_importing_opbridge():
    code = """
        import torch
        print(torch.compile(lambda x: x * 2 + 1, backend="opbridge")(torch.ones(())).item())
    """
    assert run_python(code) == "3.0"


def test_buffers_are_updated():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    assert_trains_alike(model, torch.randn(3, 5, 2, 9, 9), fullgraph=True)


def test_batch_and_length_need_no_new_compile():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, activation="gelu", batch_first=True)
    batches = [torch.randn(size, length, 16) for size, length in [(3, 7), (5, 33), (2, 18), (9, 4)]]
    assert_trains_alike(layer, batches, dynamic=True, fullgraph=True)
    assert counters["stats"]["unique_graphs"] == 1


def test_integer_arguments_of_either_sign():
    def function(x, n):
        return (x * n + (n // 3)).sum(0)

    compiled = backend(function, dynamic=True)
    for n in (5, 7, -4, 100):
        x = torch.randn(6, 11)[:, : abs(n) % 5 + 2]
        torch.testing.assert_close(compiled(x, n), function(x, n))


def test_writes_and_aliases_are_as_in_eager():
    def function(x, y):
        x.mul_(2)
        z = y.exp()
        return x[1:], z, z.t(), y

    ours, theirs, y = torch.ones(4), torch.ones(4), torch.randn(2, 3)
    got = backend(function, fullgraph=True)(ours, y)
    torch.testing.assert_close((got, ours), (function(theirs, y), theirs))
    assert got[0].data_ptr() == ours[1:].data_ptr()
    assert got[1].data_ptr() == got[2].data_ptr()


def test_dropout_draws_what_eager_draws():
    def function(x):
        return nn.functional.dropout(x.tanh(), 0.5).sum()

    x, results = torch.randn(50, requires_grad=True), []
    for run in (backend(function), function):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(run(x), x))
    torch.testing.assert_close(*results)


def test_nodes_that_pytorch_must_run():
    def function(x):
        y = x.exp() * x.shape[0] ** -0.5
        picked = y[y > 0.3].log().sum()
        return torch.cond(picked > 0, torch.sin, torch.cos, [y]) * picked

    compiled = backend(function, fullgraph=True, dynamic=True)
    for size in (5, 40):
        x = torch.randn(size, requires_grad=True)
        results = [(y := run(x), torch.autograd.grad(y.sum(), x)) for run in (compiled, function)]
        torch.testing.assert_close(*results)


def test_lazily_conjugated_tensors():
    def function(x):
        return torch.view_as_real(torch.view_as_complex(x).conj() * 2j).square().sum(1)

    x = torch.randn(3, 2, requires_grad=True)
    gradients = [torch.autograd.grad(run(x).sum(), x) for run in (backend(function), function)]
    torch.testing.assert_close(*gradients)


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(backend(model)(x), model(x), rtol=0.03, atol=0.03)


def test_a_second_derivative_raises():
    x = torch.tensor(3.0, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph|does not require grad"):  # noqa: PT012
        (first,) = torch.autograd.grad(backend(lambda x: x**3)(x), x, create_graph=True)
        first.backward()


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="max-autotune"):
        backend(torch.nn.ReLU(), mode="max-autotune")(torch.ones(2))


@pytest.mark.parametrize("ops", [llama.PYTORCH, llama.OPBRIDGE], ids=["pytorch", "opbridge"])
def test_the_demo_has_eagers_loss_curve(ops):
    steps = [llama.trainer(ops, lambda model: backend(model, fullgraph=True)), llama.trainer(ops)]
    torch.testing.assert_close(*([step() for _ in range(6)] for step in steps), rtol=0, atol=1e-3)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(*stage(channels, channels), *stage(channels, channels)[:2])

    def forward(self, x):
        y = self.body(x)
        y += x
        return y.relu_()


def stage(given, made, stride=1):
    convolution = nn.Conv2d(given, made, 3, stride, 1, bias=False)
    return convolution, nn.BatchNorm2d(made), nn.ReLU(inplace=True)


def test_a_resnet_under_autocast_has_eagers_loss_curve():
    layers = *stage(3, 8), nn.MaxPool2d(3, 2, 1), Residual(8), *stage(8, 16, 2), Residual(16)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    images, labels, twin = torch.randn(16, 3, 16, 16), torch.arange(16) % 4, copy.deepcopy(model)
    curves = []
    for run in backend(model, fullgraph=True), twin:
        optimizer = torch.optim.SGD(run.parameters(), 0.05)
        curves.append([])
        for _ in range(10):
            with torch.autocast("cpu"):
                loss = nn.functional.cross_entropy(run(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    torch.testing.assert_close(*curves, rtol=0, atol=0.02)
    assert curves[0][-1] < curves[0][0] - 0.2


def test_a_pretrained_model_has_eagers_loss_curve():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    # In eval mode there is no dropout, so the two curves can be compared.
    models = [model.eval(), copy.deepcopy(model)]
    text = tokenizer(llama.reference_manual()[:2000], return_tensors="pt").input_ids
    curves = []
    for run, own in zip([backend(models[0]), models[1]], models, strict=True):
        optimizer = torch.optim.SGD(own.parameters(), 1e-3)
        curves.append([])
        for _ in range(4):
            tokens = text[:, :48].view(2, 24)
            loss = run(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    torch.testing.assert_close(*curves, rtol=0, atol=1e-3)
    assert curves[0][-1] < curves[0][0]
    assert counters["aot_autograd"]["ok"] > 0


def test_a_returned_view_of_a_written_input_that_overlaps_another():
    def function(x, y):
        return y[:2].add_(1), x * 2

    def inputs():
        x = torch.arange(8.0)[4:]
        return x, x.view_as(x)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="opbridge")
    torch.testing.assert_close(compiled(*inputs()), function(*inputs()))
