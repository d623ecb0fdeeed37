"""The bundled module's builds for older processors, which an ordinary run would not reach."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import LOWER_CPU_LEVELS


@pytest.mark.parametrize("level", LOWER_CPU_LEVELS)
def test_lower_cpu_levels(level):
    """The level is fixed for a process, so the tests of values run again in another."""
    names = ["adamw", "cross_entropy", "loss_head", "pointwise", "rms_norm", "rope"]
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    chosen = "cpu and not geglu"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", chosen, *files],
        env={**os.environ, "OPBRIDGE_MAX_CPU_LEVEL": str(level)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
