import pytest
import torch

import opbridge


@pytest.fixture(params=["compile", "backend"])
def through(request):
    """Compiles a model for some example inputs, by one entry and then by the other."""
    torch.compiler.reset()

    def through(model, *inputs):
        if request.param == "backend":
            return torch.compile(model, backend="opbridge", fullgraph=True)
        return opbridge.compile(model, inputs)

    return through
