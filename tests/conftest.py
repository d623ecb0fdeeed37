import gc
import os

import pytest

# Tests run side by side, so no idle thread may spin and no compiler may start a pool. Inductor's
# probes of the processor would take longer than all that it compiles here.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

import torch

import opbridge
from support import ROOT
from support.export_scans import scan_the_dispatcher_once_for_each_export
from support.gpu_plugins import ContextGuard, EarlyFailures

# Tracing makes so many objects that the collector would take a seventh of the time.
gc.set_threshold(30_000)
scan_the_dispatcher_once_for_each_export()


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    """Tests neither read nor fill the user's caches."""
    os.environ["OPBRIDGE_CACHE_DIR"] = str(tmp_path_factory.mktemp("opbridge-cache"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor-cache"))


@pytest.fixture(scope="session")
def interfaces():
    return opbridge.load_source(
        ROOT / "tests/bridge/modules/interfaces.cpp", namespace="interfaces", flags=["-O1"]
    )


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


_CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


@pytest.fixture(params=["cpu", _CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[_CUDA])
def gpu(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption("--gpu-only", action="store_true", help="run only the tests that need a GPU")


def _check_context():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def pytest_configure(config):
    config.pluginmanager.register(ContextGuard(_check_context))
    if config.getoption("--gpu-only"):
        config.pluginmanager.register(EarlyFailures(config))


def pytest_collection_modifyitems(config, items):
    def needs_gpu(item):
        reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
        return any(
            reason.startswith(("no GPU", "needs a GPU", "needs two GPUs")) for reason in reasons
        )

    if config.getoption("--gpu-only"):
        items[:] = filter(needs_gpu, items)
