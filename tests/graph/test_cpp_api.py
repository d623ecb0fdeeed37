"""<opbridge/graph.h>, in a program that has no Python."""

import shutil

import torch

import opbridge
from support import ROOT
from support.graphs import (
    PACKED,
    blob_bytes,
    build_and_run,
    params_bytes,
    scaling_graph,
    write_files,
)


def test_a_program_runs_bundles_and_system_libraries(tmp_path):
    opbridge.load_graph(**write_files(tmp_path, *scaling_graph())).save(tmp_path / "net.opb")
    (tmp_path / "blob").write_bytes(blob_bytes(*scaling_graph()))
    misnamed = {"layer.0.weight": torch.zeros(3), "gian": torch.zeros(3)}
    (tmp_path / "misnamed.params").write_bytes(params_bytes(misnamed))
    (tmp_path / "model.c").write_text(
        f'#define UNDEFINED_NAMES\n#define BLOB "{tmp_path / "blob"}"\n#include "{ROOT / PACKED}"\n'
    )

    shutil.copy(ROOT / "tests/compiler/data/writes_version_3.opb", tmp_path / "state.opb")

    printed = build_and_run(ROOT / "tests/graph/program", tmp_path, tmp_path / "model.c")

    assert printed.splitlines() == [
        "3 3 4 8 3 9 0",
        "2",
        "60",
        'default {"nodes" gain',
        "x 1 1",
        "net.opb: weight 'layer.0.weight' has no value. Set it first.",
        "60",
        "6",
        "60",
        "misnamed.params: net.opb has no weight named 'gian', so it would keep its old 'gain'.",
        "6",
        "net.opb: it was built for cpu, so it cannot run on cuda.",
    ]
    assert (tmp_path / "again.opb").read_bytes() == (tmp_path / "net.opb").read_bytes()
