import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    """Tests neither read nor fill the user's caches."""
    os.environ["OPBRIDGE_CACHE_DIR"] = str(tmp_path_factory.mktemp("opbridge-cache"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor-cache"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
