"""A package of kernels. Importing it registers ``torch.ops.squared_relu``."""

from pathlib import Path

import opbridge

_library = opbridge.load(Path(__file__).with_name("kernels.so"), namespace="squared_relu")
squared_relu = _library.squared_relu
