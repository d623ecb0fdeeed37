import pytest
import torch


@pytest.fixture(params=["float32", "float64", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def randn(device, dtype):
    def make(*shape):
        return torch.randn(shape, dtype=torch.float64).to(device, dtype)

    return make


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
