"""Builds a kernel module from text, and points the compiler's messages into the user's file."""

import linecache
import re
import sys
from collections.abc import Mapping, Sequence

import torch

from opbridge._library import Library, build_settings

#: A text is built as a file that is named by its digest. g++ says `:12`, and nvcc `(12)`.
_PLACE = re.compile(
    r"(?:(?:/[^\n:]*)?/[0-9a-f]{32}|\bcuda_source)\.(cpp|cu)\b(?::(\d+)|\((\d+)\))?"
)


def load_inline(
    source: str = "",
    *,
    namespace: str,
    cuda_source: str = "",
    ops: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
    cuda_flags: Sequence[str] = (),
    link_flags: Sequence[str] = (),
    debug: bool = False,
    emulate: bool = False,
) -> Library:
    """As ``load_source``, for the text of a C++ file, of a CUDA file, or of both."""
    if not (isinstance(source, str) and isinstance(cuda_source, str) and (source or cuda_source)):
        raise TypeError("load_inline: give the source as one string. For files, use load_source.")
    settings = build_settings(
        "load_inline", flags, cuda_flags, link_flags, bool(cuda_source), debug, emulate
    )
    # The emulator's messages come long after the build, so they need a name that says something.
    naming = '#line 1 "cuda_source.cu"\n' if emulate else ""
    texts = ([text] if text else [] for text in (source, naming + cuda_source))
    given = None if ops is None else dict(ops)
    try:
        return Library(
            namespace, torch.ops.opbridge._load_inline(*texts, *settings, namespace, given)
        )
    except RuntimeError as error:
        caller = sys._getframe(1).f_code.co_filename
        origins = {
            "cpp": _origin(source, caller, "<source>"),
            "cu": _origin(cuda_source, caller, "<cuda_source>"),
        }

        def place(found: re.Match[str]) -> str:
            (file, offset), line = origins[found[1]], found[2] or found[3]
            return f"{file}:{int(line) + offset}" if line else file

        told, _, _ = str(error).partition("The command was: ")
        raise RuntimeError(_PLACE.sub(place, told)) from None


def _origin(text: str, file: str, otherwise: str) -> tuple[str, int]:
    """The file in which the text is written, and how many lines come before it there."""
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    wanted = [(at, line.strip()) for at, line in enumerate(text.split("\n")) if line.strip()]
    longest_at, longest = max(
        wanted, key=lambda pair: ("\\" not in pair[1], len(pair[1])), default=(0, "\0")
    )

    def matches(offset: int) -> int:
        return sum(
            0 <= at + offset < len(lines) and line in lines[at + offset] for at, line in wanted
        )

    offsets = [at - longest_at for at, line in enumerate(lines) if longest in line]
    best = max(offsets, key=matches, default=None)
    return (file, best) if best is not None and 2 * matches(best) > len(wanted) else (otherwise, 0)
