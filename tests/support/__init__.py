"""What the Python tests share."""

import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

_numbers = itertools.count()


def fresh_namespace():
    return f"test_{next(_numbers)}"


def run_python(code, *arguments, cwd=None, **environment):
    """Runs `code` in a new interpreter, requires success, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()
