"""Matrix products into a given buffer, each by the fastest route for its dtype and device."""

import functools
from typing import Any

import torch
from torch import Tensor


def _native_is_faster(b: Tensor) -> bool:
    """With AVX2, PyTorch's library keeps up with our kernels unless it must transpose `b`."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability == "AVX512" or (capability == "AVX2" and b.stride(0) == 1)


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the CPU is faster in this type than in float32. A float16 sum could overflow."""
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


def multiply_into(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None) -> None:
    """out = a @ b + start, where `start` is a row or `out`. For 16 bits, `out` may be float32.

    For 16 bits the CPU may copy all three, so keep them small there.
    """
    is_narrow = a.is_cpu and a.itemsize == 2
    if is_narrow and not cpu_multiplies(a.dtype):
        wide = out if out.dtype == torch.float32 else out.new_empty(out.shape, dtype=torch.float32)
        multiply_into(wide, a.float(), b.float(), None if start is None else start.float())
        if wide is not out:
            out.copy_(wide)
    elif is_narrow and out.dtype != a.dtype:
        out.copy_(a @ b) if start is None else torch.add(start, a @ b, out=out)
    elif a.is_cpu and a.dtype == torch.float32 and _native_is_faster(b):
        torch.ops.opbridge._matmul_(out, a, b, start)
    else:
        options: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
        if start is None:
            torch.mm(a, b, out=out, **options)
        else:
            torch.addmm(start, a, b, out=out, **options)
