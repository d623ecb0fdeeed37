import pytest
import torch

import opbridge
from support import built_module, fresh_namespace


@pytest.fixture
def calculus():
    """A new namespace each time, since a formula stays with its op."""
    module = built_module("tests/bridge/modules/calculus.cpp")
    return opbridge.load(module, namespace=fresh_namespace())


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
