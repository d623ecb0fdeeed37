"""Errors reach Python whole, whatever bytes they quote."""

import os

import pytest
import torch

import opbridge
from support import ROOT, fresh_namespace

LATIN = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    ("said", "shown"),
    [("Größe".encode(), "Größe"), ("Größe".encode("cp1252"), "Gr\ufffd+e"), (b"a\xc3", "a\ufffd")],
)
def test_a_kernels_message(corners, said, shown):
    for op in corners.complain, torch.ops.corners.complain:
        with pytest.raises(RuntimeError, match=f"corners::complain: the kernel failed: {shown}$"):
            op(torch.tensor(list(said), dtype=torch.uint8))


def test_a_compilers_output_goes_on_after_a_nul(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text("#!/bin/sh\nprintf '\\377\\376n\\0o\\0 and the rest' >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    (tmp_path / "any.cpp").touch()
    with pytest.raises(RuntimeError, match="n\ufffdo\ufffd and the rest"):
        opbridge.load_source(tmp_path / "any.cpp", namespace=fresh_namespace())


@pytest.mark.parametrize(
    "load",
    [
        lambda path: opbridge.load(path, namespace="never"),
        lambda path: opbridge.load_source(path, namespace="never"),
        opbridge.load_graph,
        lambda path: torch.ops.opbridge.load_graph(os.fsencode(path)),
    ],
    ids=["load", "load_source", "load_graph", "torch.ops"],
)
def test_a_path_that_is_not_utf8(tmp_path, load):
    (tmp_path / f"{LATIN}_junk.c").write_text("junk")
    (tmp_path / f"{LATIN}_loop.c").symlink_to(f"{LATIN}_loop.c")
    for name in "absent", "junk", "loop":
        with pytest.raises(RuntimeError, match=f"caf\ufffd_{name}"):
            load(tmp_path / f"{LATIN}_{name}.c")


def test_building_among_names_that_are_not_utf8(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", str(tmp_path / LATIN))
    lib = opbridge.load_source(
        ROOT / "tests/graph/modules/packed.c",
        namespace=fresh_namespace(),
        ops={"add_one": "(x: float32[N]) -> (y: float32[N])"},
        flags=["-I", str(tmp_path / LATIN)],
    )
    assert lib.add_one(torch.ones(1)).item() == 2
