"""Runs exports through opbridge and through TVM's C interface, and prints whether they agree.

python beside_tvm.py LIBTVM TVM_FIRST EXPORT...
"""

import ctypes
import sys
from ctypes import byref, c_int, c_int64, c_void_p
from pathlib import Path

import numpy as np
import torch

import opbridge

INT, DEVICE = 0, 6


class Tvm:
    def __init__(self, path):
        self.library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    def call(self, module, name, *arguments):
        function, result = c_void_p(), c_void_p()
        assert self.library.TVMModGetFunction(module, name, 0, byref(function)) == 0
        values = (c_int64 * len(arguments))(*(value for value, _ in arguments))
        codes = (c_int * len(arguments))(*(code for _, code in arguments))
        results = byref(result), byref(c_int())
        assert self.library.TVMFuncCall(function, values, codes, len(codes), *results) == 0
        return result

    def run(self, path, inputs, like):
        factory = c_void_p()
        assert self.library.TVMModLoadFromFile(bytes(path), b"", byref(factory)) == 0
        executor = self.call(factory, b"default", (1, DEVICE))
        for at, x in enumerate(inputs):
            array = self.call(executor, b"get_input", (at, INT))
            assert self.library.TVMArrayCopyFromBytes(array, *self.memory_of(x)) == 0
        self.call(executor, b"run")
        outputs = [torch.empty_like(y) for y in like]
        for at, y in enumerate(outputs):
            array = self.call(executor, b"get_output", (at, INT))
            assert self.library.TVMArrayCopyToBytes(array, *self.memory_of(y)) == 0
        return outputs

    @staticmethod
    def memory_of(tensor):
        return c_void_p(tensor.data_ptr()), c_int64(tensor.nbytes)


tvm = Tvm(sys.argv[1]) if int(sys.argv[2]) else None
nets = {Path(path): opbridge.load_graph(path) for path in sys.argv[3:]}
tvm = tvm or Tvm(sys.argv[1])
for path, net in [*nets.items()] * 2:
    inputs = [*map(torch.tensor, np.load(path.with_suffix(".inputs.npz")).values())]
    ours = net(*inputs)
    ours = ours if isinstance(ours, tuple) else [ours]
    print(all(map(torch.equal, ours, tvm.run(path, inputs, ours))))
