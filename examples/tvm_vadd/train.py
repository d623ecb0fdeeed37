"""Fits an offset through the kernels of the library that build.py made."""

import sys

import torch

import opbridge

# A call clause gives the name with its attributes, and passes the output twice.
OPS = {
    "vadd": "(a: T[...], b: T[...]) -> (c: T[...]) @broadcast @rowwise",
    "vadd_backward": "(grad_c: T[...]) -> (grad_a: T[...], grad_b: T[...]) = backward_vadd",
    "copy": "(x: T[...]) -> (y: T[...]) = accumulatereq_kWriteTo(x, y, y)",
    "add_": "(total: mut T[...], x: T[...]) -> () = accumulatereq_kAddTo(x, total, total)",
}


def main() -> None:
    lib = opbridge.load(sys.argv[1], namespace="tvmop", ops=OPS)
    x, wanted = torch.randn(64, 3), torch.tensor([1.0, -2.0, 3.0])
    offset = torch.zeros(3, requires_grad=True)
    for _ in range(50):
        loss = (lib.vadd(x, offset) - (x + wanted)).square().mean()
        (grad,) = torch.autograd.grad(loss, offset)
        lib.add_(offset.detach(), -grad)
    print("offset:", *(f"{value:.3f}" for value in lib.copy(offset.detach()).tolist()))


if __name__ == "__main__":
    main()
