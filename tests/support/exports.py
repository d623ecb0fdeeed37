"""Models built by a real TVM, through tests/tvm/export_models.py."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from support import ROOT

_folder = tempfile.TemporaryDirectory(prefix="opbridge-exports-")


def tvm_python():
    return os.environ.get("TVM_PYTHON") or pytest.skip("TVM_PYTHON names no Python that has TVM")


@functools.cache
def exported(name):
    """The library's path."""
    folder = Path(_folder.name)
    if not (folder / f"{name}.so").exists():
        subprocess.run(
            [tvm_python(), ROOT / "tests/tvm/export_models.py", folder, name], check=True
        )
    return folder / f"{name}.so"


def recorded(name):
    """The inputs by name, and the list of TVM's own results for them."""
    inputs, outputs = (
        np.load(exported(name).with_suffix(f".{part}.npz")) for part in ("inputs", "outputs")
    )
    return {k: torch.tensor(v) for k, v in inputs.items()}, [*map(torch.tensor, outputs.values())]
