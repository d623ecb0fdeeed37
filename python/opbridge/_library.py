"""Building and loading kernel modules."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from opbridge._cuda_architectures import architecture_flags
from opbridge._emulation import emulation_flags
from opbridge._installation import include_dir
from opbridge._native import Op
from opbridge._op import document, op_named

StrPath = str | os.PathLike[str]


class Library:
    """The ops of one loaded module, as attributes. Only the loading functions make one."""

    def __init__(self, namespace: str, signatures: Mapping[str, str]) -> None:
        for name, signature in signatures.items():
            op = op_named(namespace, name)
            document(op, signature)
            setattr(self, name, op)

    def __repr__(self) -> str:
        public = (op for name, op in vars(self).items() if not name.startswith("_"))
        return "\n  ".join(["opbridge.Library:", *map(repr, public)])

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
    debug: bool = False,
    emulate: bool = False,
) -> Library:
    """Build C, C++ and CUDA files into one module, or find it in the cache, and ``load`` it.

    ``flags`` go to the C++ compiler, ``cuda_flags`` to nvcc and ``link_flags`` to the link, one
    argument to an item. A change to a source, a header, a flag or the compiler builds again.
    With ``debug``, every index through the kit's views is checked. With ``emulate``, the CUDA
    kernels become the ops' CPU kernels, for tests: that needs no GPU and no nvcc.
    """
    paths = _encoded([sources] if isinstance(sources, str | bytes | os.PathLike) else sources)
    has_cuda = any(path.endswith(b".cu") for path in paths)
    settings = build_settings(
        "load_source", flags, cuda_flags, link_flags, has_cuda, debug, emulate
    )
    given = None if ops is None else dict(ops)
    return Library(namespace, torch.ops.opbridge._load_source(paths, *settings, namespace, given))


def build_settings(
    caller: str,
    flags: Sequence[str],
    cuda_flags: Sequence[str],
    link_flags: Sequence[str],
    has_cuda: bool,
    debug: bool,
    emulate: bool,
) -> list[object]:
    """The kit's folder, the three lists of flags and `emulate`, as the plugin takes them."""
    if any(isinstance(words, str) for words in (flags, cuda_flags, link_flags)):
        raise TypeError(f"{caller}: give flags as a list of strings, such as ['-O2', '-g'].")
    checks = ["-DOPBRIDGE_DEBUG"] if debug else []
    if emulate and not has_cuda:
        raise ValueError(f"{caller}: emulate=True is for CUDA, but no source is. Leave it out.")
    if emulate:
        cuda_flags = [*checks, *emulation_flags(caller, cuda_flags)]
    else:
        cuda_flags = [*architecture_flags(cuda_flags), *checks, *cuda_flags] if has_cuda else []
    lists = map(_encoded, ([*checks, *flags], cuda_flags, link_flags))
    return [os.fsencode(include_dir()), *lists, emulate]


def _encoded(words: Iterable[StrPath]) -> list[bytes]:
    return [os.fsencode(word) for word in words]
