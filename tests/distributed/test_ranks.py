"""Two processes on torch.distributed match one. The scenarios are in ranks.py."""

import os
import subprocess
import sys

import pytest

from distributed import ranks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"OPBRIDGE_CACHE_DIR": str(folder / "cache")}
    processes = [
        subprocess.Popen([sys.executable, ranks.__file__, str(rank), folder], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.mark.parametrize("name", ranks.SCENARIOS)
def test_two_ranks(outcomes, name):
    for rank in 0, 1:
        outcome = (outcomes / f"{name}.{rank}").read_text()
        assert outcome == "passed", outcome
