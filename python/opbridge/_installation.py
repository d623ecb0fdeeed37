"""The compiled parts of the package. Importing this loads the plugin."""

import importlib.util
import os
from pathlib import Path

import torch

from opbridge import _build_info

# An editable install keeps these apart from the Python sources.
ROOT = Path(_build_info.__file__).parent


def plugin_path() -> str:
    """The plugin alone, for ``torch.ops.load_library`` or a C++ program's ``dlopen``."""
    return str(ROOT / "lib" / "libopbridge.so")


def include_dir() -> str:
    """The folder to pass to a compiler's ``-I`` for ``<opbridge/kernel.h>``."""
    return str(ROOT / "include")


def cmake_dir() -> str:
    """The value of ``opbridge_DIR`` for CMake's ``find_package(opbridge)``."""
    return str(ROOT / "cmake")


def _load_plugin() -> None:
    running = ".".join(torch.__version__.split(".")[:2])
    if running != _build_info.TORCH_VERSION:
        raise ImportError(
            f"opbridge was built for PyTorch {_build_info.TORCH_VERSION}, but this is PyTorch "
            f"{running}. Install it again with `pip install --no-build-isolation --no-cache-dir "
            "--force-reinstall --no-deps`; kernel modules need no rebuild."
        )
    torch.ops.load_library(plugin_path())
    ffi = importlib.util.find_spec("tvm_ffi")
    if ffi is not None and ffi.origin is not None:
        torch.ops.opbridge._set_ffi_folder(os.fsencode(Path(ffi.origin).with_name("lib")))


_load_plugin()
