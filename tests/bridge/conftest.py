import pytest
import torch

import opbridge
from support import ROOT

MODULES = ROOT / "tests/bridge/modules"


@pytest.fixture(scope="session")
def layouts():
    return opbridge.load_source(MODULES / "layouts.cpp", namespace="layouts", flags=["-O2"])


@pytest.fixture(scope="session")
def calculus():
    return opbridge.load_source(MODULES / "calculus.cpp", namespace="calculus", flags=["-O1"])


@pytest.fixture(scope="session")
def corners():
    return opbridge.load_source(MODULES / "corners.cpp", namespace="corners")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
