"""Building and loading kernel modules."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from opbridge._installation import include_dir
from opbridge._native import Op
from opbridge._op import document, op_named

StrPath = str | os.PathLike[str]


class Library:
    """The ops of one loaded module, as attributes. Only ``load`` and ``load_source`` make one."""

    def __init__(self, namespace: str, signatures: Mapping[str, str]) -> None:
        for name, signature in signatures.items():
            op = op_named(namespace, name)
            document(op, signature)
            setattr(self, name, op)

    def __repr__(self) -> str:
        return "\n  ".join(["opbridge.Library:", *map(repr, vars(self).values())])

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Op: ...


def load(path: StrPath, *, namespace: str, ops: Mapping[str, str] | None = None) -> Library:
    """Register a compiled module's kernels as ops under ``torch.ops.<namespace>``.

    ``ops`` gives signatures for a module that carries none. If one is rejected, none is registered.
    Loading a rebuilt module swaps the kernels behind the same ops. A module is native code: load
    only those that you trust.
    """
    given = None if ops is None else dict(ops)
    return Library(namespace, torch.ops.opbridge.load_module(os.fsencode(path), namespace, given))


def load_source(
    sources: StrPath | Iterable[StrPath],
    *,
    namespace: str,
    ops: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
    cuda_flags: Sequence[str] = (),
    link_flags: Sequence[str] = (),
) -> Library:
    """Build C, C++ and CUDA files into one module, or find it in the cache, and ``load`` it.

    ``flags`` go to the C++ compiler, ``cuda_flags`` to nvcc and ``link_flags`` to the link, one
    argument to an item. A change to a source, a header or a flag builds again.
    """
    if any(isinstance(words, str) for words in (flags, cuda_flags, link_flags)):
        raise TypeError("load_source: give flags as a list of strings, such as ['-O2', '-g'].")
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    paths = [os.fsencode(source) for source in listed]
    has_cuda = any(path.endswith(b".cu") for path in paths)
    cuda_flags = [*_architecture_flags(), *cuda_flags] if has_cuda else []
    built = torch.ops.opbridge._build_module(
        paths, include_dir(), list(flags), cuda_flags, list(link_flags)
    )
    return load(built, namespace=namespace, ops=ops)


def _architecture_flags() -> list[str]:
    """For TORCH_CUDA_ARCH_LIST, or else for this machine's GPUs, or else for sm_80 and later."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not wanted:
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        wanted = sorted({f"{major}.{minor}" for major, minor in capabilities}) or ["8.0+PTX"]
    flags = []
    for name in wanted:
        number = name.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if name.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags
