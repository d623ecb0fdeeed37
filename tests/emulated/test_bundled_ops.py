"""The bundled ops' CUDA kernels, as they are, on the CPU."""

import functools
import importlib
import inspect
import re
import shutil

import pytest
import torch

import opbridge
from library import test_loss_head, test_optimizer
from library.checks import REFERENCES, check
from library.conftest import dtype, randn, set_threads  # noqa: F401
from library.test_loss_head import _small_chunks  # noqa: F401
from opbridge.testing import check_op
from support import ROOT
from support.emulation import emulated, kernels_that_never_ran

LIBRARY = ROOT / "kernels/library"
SOURCES = sorted(LIBRARY.glob("cuda/*.cu"))


@functools.cache
def bundled():
    return emulated(*SOURCES, cuda_flags=["-I", LIBRARY])


def adamw_step(param, grad, exp_avg, exp_avg_sq, step, *_):
    optimizer = torch.optim.AdamW([param], foreach=False)
    param.grad = grad
    state = {"step": torch.tensor(step - 1.0), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    optimizer.state[param] = state
    optimizer.step()


def random(*shape):
    return torch.randn(shape)


def losses(rows, classes):
    target = torch.randint(classes, [rows])
    target[1] = -100
    return random(rows, classes), target


#: check_op adds misaligned and strided copies of each, and the sizes 0, 1 and 67 along each axis.
SAMPLES = {
    # Whole packs and then a tail, and a broadcast input.
    "vadd": lambda: [(random(2051), random(2051)), (random(3, 16), random(3, 1))],
    "swiglu": lambda: [(random(2051), random(2051))],
    # Many rows to a block, and rows of more than one span with a part of one left over.
    "rms_norm": lambda: [(random(70, 24), random(24)), (random(2, 8200), random(8200))],
    # Heads that do not fill the last group.
    "rope": lambda: [(random(2, 5, 3, 24), random(2, 3, 16), random(2, 3, 16), 8)],
    # Rows that start at every alignment, within one warp and over several.
    "cross_entropy": lambda: [losses(9, 13), losses(3, 2501)],
    "adamw_step_": lambda: [(random(2051), random(2051), random(2051), random(2051).abs(), 3)],
}


@functools.cache
def report_on(name):
    reference = REFERENCES.get(name, adamw_step)
    return check_op(getattr(bundled(), name), reference, SAMPLES[name]())


@pytest.mark.parametrize("name", SAMPLES)
def test_each_op_and_its_backward_match_float64(name):
    report = report_on(name)
    assert {"float16", "bfloat16", "float32", "float64"} <= set(report.dtypes)
    assert bool(report.derivatives) == (name != "adamw_step_")


@pytest.mark.parametrize("label", [-1, 5, 2**32])
def test_a_target_out_of_range_fails_an_assertion(label):
    with pytest.raises(RuntimeError, match="a target is out of range"):
        bundled().cross_entropy(torch.zeros(3, 5), torch.tensor([0, label, 4]))


def barriers(path):
    return [found.span() for found in re.finditer(r"__syncthreads\(\);", path.read_text())]


RMS_NORM, KIT = LIBRARY / "cuda/rms_norm.cu", ROOT / "kernels/include/opbridge/cuda.h"
ONLY_FLOAT32 = """
constexpr auto& kForward = rms_norm<Cuda, float, float>;
constexpr auto& kBackward = rms_norm_backward<Cuda, float, float>;
OPBRIDGE_EXPORT_CUDA(kForward, kRmsNorm);
OPBRIDGE_EXPORT_CUDA(kBackward, kRmsNormBackward);
"""


@pytest.mark.parametrize(
    ("path", "span"),
    [(path, span) for path in (RMS_NORM, KIT) for span in barriers(path)],
    ids=lambda value: getattr(value, "name", None),
)
def test_each_barrier_of_rms_norm_is_missed(path, span, tmp_path, monkeypatch):
    shutil.copy(RMS_NORM, tmp_path)
    shutil.copy(KIT, tmp_path)
    text = path.read_text()
    (tmp_path / path.name).write_text(text[: span[0]] + text[span[1] :])
    # The edited header is read first, in the installed one's place.
    source = tmp_path / RMS_NORM.name
    body = source.read_text().replace(
        "OPBRIDGE_EXPORT_NORMS(OPBRIDGE_EXPORT_CUDA, Cuda);", ONLY_FLOAT32
    )
    source.write_text(body.replace("<opbridge/cuda.h>", '"cuda.h"'))
    (tmp_path / "cuda").mkdir()
    rows = (LIBRARY / "cuda/rows.h").read_text()
    (tmp_path / "cuda/rows.h").write_text(rows.replace("<opbridge/cuda.h>", '"../cuda.h"'))
    library = emulated(source, cuda_flags=["-I", LIBRARY])
    monkeypatch.setattr(opbridge.ops, "rms_norm", library.rms_norm)
    with pytest.raises(RuntimeError, match="is in a race"):
        check("rms_norm", random(9, 1024), random(1024))


def test_the_weights_gradient_does_not_drift():
    """These rows make each thread's sums as long as they can get."""
    tall = torch.ones(2**14, 2)
    grad = bundled().rms_norm_backward(torch.full_like(tall, 0.1), tall, tall[0].clone(), 0.0)[1]
    torch.testing.assert_close(grad, torch.full_like(grad, 0.1 * len(tall)), rtol=2e-6, atol=0)


@pytest.fixture
def device(monkeypatch):
    """Puts the emulated ops in the bundled ones' place, for the tests below."""
    for name in vars(bundled()).keys() & vars(opbridge.ops).keys():
        behind_a_function = "_cross_entropy" if name == "cross_entropy" else name
        monkeypatch.setattr(opbridge.ops, behind_a_function, getattr(bundled(), name))
    return "cpu"


# What tests/library asks of each device, it asks of the emulator too.
TOPICS = "adamw batches cross_entropy loss_head optimizer pointwise rms_norm rope"
for topic in TOPICS.split():
    module = importlib.import_module(f"library.test_{topic}")
    for name, test in vars(module).items():
        is_test = name.startswith("test_") and "geglu" not in name  # That op has no kernel.
        if is_test and {"randn", "device"} & {*inspect.signature(test).parameters}:
            globals()[f"test_{topic}_{name.removeprefix('test_')}"] = test
del globals()["test_rms_norm_long_sums_do_not_drift"]  # Its million rows would take minutes.


def test_every_instance_of_every_kernel_is_reached(device):
    for name in SAMPLES:
        report_on(name)
    for each in torch.float32, torch.float64, torch.bfloat16, torch.float16:
        test_loss_head.test_ignored_rows_in_the_kernel(device, each)
        for amsgrad in False, True:
            test_optimizer.test_each_dtype(device, each, amsgrad)
    assert kernels_that_never_ran(bundled(), SOURCES) == []
