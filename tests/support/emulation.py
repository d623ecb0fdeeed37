"""Builds device code for the emulator, and tells which of its kernels have run."""

import re
from pathlib import Path

import torch

import opbridge
from support import ROOT, fresh_namespace

MODULES = ROOT / "tests/emulated/modules"
_DEFINITION = re.compile(r"(?:(?!//)[^`#])*\b__globa[l]__\b(?![^{]*\);$)")


def emulated(*sources, **options):
    sources = [*sources, MODULES / "launch_counts.cu"]
    return opbridge.load_source(sources, namespace=fresh_namespace(), emulate=True, **options)


def kernels_written_in(path):
    """The lines that define one, outside comments, macros and Markdown's code spans."""
    lines = enumerate(Path(path).read_text().splitlines(), start=1)
    return {at for at, line in lines if _DEFINITION.match(line)}


def kernels_that_never_ran(library, sources):
    """Also each instance of a template that never did, and each template that has no instance."""
    text = bytes(library.launch_counts(torch.ones(1)).tolist()).decode().rstrip("\0")
    rows = [row.split("\t") for row in text.splitlines()]
    built = {(Path(file).resolve(), int(line)) for _, file, line, _ in rows}
    written = {(path, line) for path in sources for line in kernels_written_in(path)}
    idle = [signature for launches, _, _, signature in rows if launches == "0"]
    return [f"{path}:{line}" for path, line in sorted(written - built)] + idle
