"""Builds an operator library with TVM, named as MXNet's contrib/tvmop named its kernels.

It needs `pip install apache-tvm`. The library does not: it needs only apache-tvm-ffi.
"""

import sys
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import te

RANK = 5


def placeholder(dtype: str, rank: int) -> Any:
    return te.placeholder([te.var(dtype="int64") for _ in range(rank)], dtype)


def kernel(name: str, tensors: Sequence[Any], **attributes: object) -> dict[str, Any]:
    """The name is followed by each attribute, and then by each tensor's dtype and rank."""
    symbol = name + "".join(f"{key}_{value}" for key, value in attributes.items())
    symbol += "".join(f"{tensor.dtype}_{len(tensor.shape)}" for tensor in tensors)
    function = te.create_prim_func(tensors).with_attr("global_symbol", symbol)
    schedule = tvm.s_tir.Schedule(function)
    block = schedule.get_child_blocks(schedule.get_sblock("root"))[0]
    schedule.parallel(schedule.fuse(*schedule.get_loops(block)))
    return {symbol: schedule.mod["main"]}


def vadd(dtype: str) -> dict[str, Any]:
    """It exists at one rank only, so callers put unit axes in front."""
    a = placeholder(dtype, RANK)
    b = te.placeholder(a.shape, dtype)
    return kernel("vadd", [a, b, te.compute(a.shape, lambda *i: a[i] + b[i])])


def accumulate(dtype: str, req: str) -> dict[str, Any]:
    """It gets its output twice: once to add to, if `req` says so, and once to write."""
    x = placeholder(dtype, RANK)
    old = te.placeholder(x.shape, dtype)
    new = te.compute(x.shape, lambda *i: x[i] + old[i] if req == "kAddTo" else x[i])
    return kernel("accumulate", [x, old, new], req=req)


def backward_vadd(dtype: str) -> dict[str, Any]:
    grad = placeholder(dtype, RANK)
    both = te.compute(grad.shape, lambda *i: (grad[i], grad[i]))
    return kernel("backward_vadd", [grad, *both])


def main() -> None:
    kernels: dict[str, Any] = {}
    for dtype in ("float32", "float64"):
        kernels |= vadd(dtype) | backward_vadd(dtype)
        kernels |= accumulate(dtype, "kWriteTo") | accumulate(dtype, "kAddTo")
    tvm.compile(tvm.IRModule(kernels), target="llvm").export_library(sys.argv[1])


if __name__ == "__main__":
    main()
