"""TVM's side of tvm_graphs.py, which runs this under TVM_PYTHON.

It answers each line of input, a number of calls, with the seconds per call of each way to call.
"""

import sys
import timeit

import numpy as np
from tvm.contrib import graph_executor

import tvm

library, graph, inputs, outputs = sys.argv[1:]
module = tvm.runtime.load_module(library)
if graph:
    with open(graph) as file:
        net = graph_executor.create(file.read(), module, tvm.cpu())
else:
    net = graph_executor.GraphModule(module["default"](tvm.cpu()))
[(name, value)] = np.load(inputs).items()
x = tvm.nd.array(value)


def on_its_own_arrays() -> object:
    """The output is not copied, so the next call overwrites it."""
    net.set_input(name, x)
    net.run()
    return net.get_output(0)


def on_numpy_arrays() -> object:
    net.set_input(name, value)
    net.run()
    return net.get_output(0).numpy()


on_its_own_arrays()
np.save(outputs, net.get_output(0).numpy())
print("ready", flush=True)
for calls in map(int, sys.stdin):
    on_its_own_arrays()
    ways = on_its_own_arrays, on_numpy_arrays
    print(*(timeit.timeit(way, number=calls) / calls for way in ways), flush=True)
