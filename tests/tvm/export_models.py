"""Builds models with a real TVM, and records that TVM's results for them.

    $TVM_PYTHON tests/tvm/export_models.py FOLDER NAME...

For each name this writes NAME.so, NAME.json, NAME.params, NAME.inputs.npz and NAME.outputs.npz.
"""

import os
import sys
from pathlib import Path

os.environ["TOPHUB_LOCATION"] = "NONE"  # Or TVM tries to download tuning logs.

import numpy as np
from tvm.contrib import graph_executor, nvcc

import tvm
from tvm import relay, te

random = np.random.default_rng(0)


def sample(shape, dtype="float32"):
    if "int" in dtype:
        return random.integers(-100, 100, shape).astype(dtype)
    return random.standard_normal(shape).astype(dtype)


def function_of(*outputs):
    body = outputs[0] if len(outputs) == 1 else relay.Tuple(outputs)
    return tvm.IRModule.from_expr(relay.Function(relay.analysis.free_vars(body), body))


def mlp(layers=2, width=16):
    x, params = relay.var("data", shape=(1, width)), {}
    for layer in range(layers):
        params[f"w{layer}"] = sample((width, width)) / width**0.5
        x = relay.tanh(relay.nn.dense(x, relay.var(f"w{layer}", shape=(width, width))))
    return function_of(x), params


def resnet18():
    from tvm.relay.testing import resnet

    return resnet.get_workload(num_layers=18)


def int8():
    x = relay.var("codes", shape=(1, 8, 12, 12), dtype="int8")
    kernel = relay.var("kernel", shape=(16, 8, 3, 3), dtype="int8")
    x = relay.nn.conv2d(x, kernel, kernel_size=(3, 3), channels=16, out_dtype="int32")
    x = relay.clip(relay.right_shift(x, relay.const(9)), -128, 127).astype("int8")
    weight = relay.var("weight", shape=(8, 1600), dtype="int8")
    x = relay.nn.dense(relay.nn.batch_flatten(x), weight, out_dtype="int32")
    params = {"kernel": sample((16, 8, 3, 3), "int8"), "weight": sample((8, 1600), "int8")}
    return function_of(x), params


def several():
    x, y = relay.var("x", shape=(4, 12)), relay.var("in:y.0", shape=(4, 12))
    total = x + y
    ties = relay.round(total)
    best = relay.topk(ties, k=3)
    return function_of(
        relay.greater(x, y),
        total.astype("float16") * relay.const(3, "float16"),
        best[0],
        best[1],
        relay.topk(x.astype("float16"), k=2, axis=0, ret_type="values", is_ascend=True),
        relay.topk(ties.astype("int8"), k=0, ret_type="indices", dtype="float32"),
        relay.argsort(ties, axis=0, is_ascend=False, dtype="int64"),
        relay.sort(ties.astype("int32")),
        relay.sum(total),
        relay.reshape(x, (6, 8)),
        total,
        total,
    ), {}


def convnet():
    x = relay.var("data", shape=(2, 4, 16, 16))
    params = {"kernel": sample((8, 4, 3, 3)) / 6, "weight": sample((10, 512)) / 20}
    kernel, weight = (relay.var(name, shape=value.shape) for name, value in params.items())
    x = relay.nn.relu(relay.nn.conv2d(x, kernel, padding=(1, 1), kernel_size=(3, 3), channels=8))
    x = relay.nn.batch_flatten(relay.nn.max_pool2d(x, (2, 2), (2, 2)))
    logits = relay.nn.dense(x, weight)
    return function_of(relay.nn.softmax(logits), relay.argsort(logits), x), params


def across_devices():
    """It starts and ends on the CPU, where it sorts."""
    x = relay.sigmoid(relay.var("data", shape=(4, 16)))
    x = relay.nn.softmax(relay.annotation.on_device(x, tvm.cpu()))
    return function_of(relay.sort(relay.annotation.on_device(x, tvm.cuda()))), {}


def random_numbers():
    like = te.placeholder((4,), name="like")
    fill = te.extern(
        (4,),
        [like],
        lambda _, outs: tvm.tir.call_packed("tvm.contrib.random.uniform", 0.0, 1.0, outs[0]),
        dtype="float32",
    )
    return tvm.lower(te.create_schedule(fill.op), [like, fill], name="uniform")


def two_stages_with_a_barrier():
    x = te.placeholder((1024,), name="x")
    doubled = te.compute(x.shape, lambda i: x[i] * 2)
    mirrored = te.compute(x.shape, lambda i: doubled[1023 - i] + 1)
    schedule = te.create_schedule(mirrored.op)
    outer, inner = schedule[mirrored].split(mirrored.op.axis[0], nparts=1)
    schedule[doubled].compute_at(schedule[mirrored], outer)
    schedule[doubled].parallel(doubled.op.axis[0])
    schedule[doubled].pragma(doubled.op.axis[0], "parallel_barrier_when_finish")
    schedule[mirrored].parallel(inner)
    schedule[mirrored].pragma(outer, "parallel_launch_point")
    return tvm.lower(schedule, [x, mirrored], name="mirror")


def elementwise(name, dtype, formula):
    size = te.var("size")
    a, b = (te.placeholder((size,), dtype, operand) for operand in "ab")
    c = te.compute((size,), lambda i: formula(a[i], b[i]))
    schedule = te.create_schedule(c.op)
    schedule[c].parallel(c.op.axis[0])
    return tvm.lower(schedule, [a, b, c], name=name)


def export_kernels(stem):
    kernels = [
        elementwise("vaddfloat32_1float32_1float32_1", "float32", lambda a, b: a + b),
        elementwise("vaddfloat16_1float16_1float16_1", "float16", lambda a, b: a + b),
        elementwise("less", "float32", lambda a, b: a < b),
        two_stages_with_a_barrier(),
        random_numbers(),
    ]
    tvm.build(kernels, target="llvm").export_library(f"{stem}.so")


def export_increment(stem):
    x = te.placeholder((1,), name="x")
    y = te.compute((1,), lambda i: x[i] + 1)
    tvm.build(te.create_schedule(y.op), [x, y], "llvm", name="increment").export_library(
        f"{stem}.so"
    )
    np.savez(f"{stem}.inputs.npz", x=sample((1,)))


def export_graph(stem, model, target="llvm", **options):
    module, params = model
    with tvm.transform.PassContext(opt_level=3, config={"tir.disable_vectorize": target == "c"}):
        factory = relay.build(module, target=target, params=params, **options)
    factory.export_library(f"{stem}.so")
    if "executor" in options and options["executor"].name == "aot":
        return
    Path(f"{stem}.json").write_text(factory.get_graph_json())
    Path(f"{stem}.params").write_bytes(tvm.runtime.save_param_dict(factory.get_params()))
    inputs = {
        var.name_hint: sample([*map(int, var.type_annotation.shape)], var.type_annotation.dtype)
        for var in module["main"].params
        if var.name_hint not in params
    }
    net = graph_executor.GraphModule(tvm.runtime.load_module(f"{stem}.so")["default"](tvm.cpu()))
    net.run(**inputs)
    np.savez(f"{stem}.inputs.npz", **inputs)
    outputs = [net.get_output(index).numpy() for index in range(net.get_num_outputs())]
    np.savez(f"{stem}.outputs.npz", *outputs)


class RemoveDevices(relay.ExprMutator):
    def visit_call(self, call):
        if call.op.name == "on_device":
            return self.visit(call.args[0])
        return super().visit_call(call)

    def on_module(self, module):
        return tvm.IRModule.from_expr(self.visit(module["main"]))


def compile_cuda_as(form):
    """Either form holds PTX, so it runs on any GPU from sm_80 on."""
    tvm.register_func(
        "tvm_callback_cuda_compile",
        lambda code, target: nvcc.compile_cuda(code, form, arch="sm_80"),
        override=True,
    )


def export_for_cuda(stem, model, form="fatbin", mixed=False):
    """No GPU is needed, since the results that it records are those of a build for the CPU."""
    compile_cuda_as(form)
    module, params = model
    export_graph(stem, (RemoveDevices().on_module(module), params))
    target = [tvm.target.Target("llvm"), tvm.target.Target(CUDA)] if mixed else CUDA
    with tvm.transform.PassContext(
        opt_level=3, config={"relay.fallback_device_type": 1} if mixed else {}
    ):
        factory = relay.build(module, target=target, params=params)
    factory.export_library(f"{stem}.so")
    for suffix in (".json", ".params"):
        Path(f"{stem}{suffix}").unlink()


def export_cuda_kernel(stem):
    size, a = te.var("size"), te.var("a", "float32")
    x, y = (te.placeholder((size,), name=name) for name in "xy")
    z = te.compute((size,), lambda i: a * x[i] + y[i])
    schedule = te.create_schedule(z.op)
    axes = schedule[z].split(z.op.axis[0], factor=64)
    for axis, tag in zip(axes, ["blockIdx.x", "threadIdx.x"], strict=True):
        schedule[z].bind(axis, te.thread_axis(tag))
    compile_cuda_as("fatbin")
    tvm.build(schedule, [x, y, a, z], CUDA, name="cuda_axpy").export_library(f"{stem}.so")


def export_system_library(stem):
    runtime = relay.backend.Runtime("cpp", {"system-lib": True})
    export_graph(stem, mlp(), runtime=runtime)
    module, params = mlp()
    factory = relay.build(module, target="llvm", params=params, runtime=runtime)
    factory.export_library(f"{stem}_other.so")
    factory.export_library(f"{stem}_other.tar")


NATIVE = f"llvm -mcpu={tvm.target.codegen.llvm_get_system_cpu()}"
CUDA = "cuda -arch=sm_80"
EXPORTS = {
    "mlp": lambda stem: export_graph(stem, mlp()),
    "int8": lambda stem: export_graph(stem, int8()),
    "several": lambda stem: export_graph(stem, several()),
    "resnet18": lambda stem: export_graph(stem, resnet18(), NATIVE),
    "c_target": lambda stem: export_graph(stem, int8(), "c"),
    "system": export_system_library,
    "linked_params": lambda stem: export_graph(
        stem, mlp(), executor=relay.backend.Executor("graph", {"link-params": True})
    ),
    "aot": lambda stem: export_graph(stem, mlp(), executor=relay.backend.Executor("aot")),
    "kernels": export_kernels,
    "cuda_convnet": lambda stem: export_for_cuda(stem, convnet()),
    "cuda_ptx": lambda stem: export_for_cuda(stem, mlp(layers=8, width=64), "ptx"),
    "cuda_mixed": lambda stem: export_for_cuda(stem, across_devices(), mixed=True),
    "cuda_kernel": export_cuda_kernel,
    "increment": export_increment,
    "small": lambda stem: export_graph(stem, mlp(layers=8, width=64), NATIVE),
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        EXPORTS[name](Path(sys.argv[1]) / name)
