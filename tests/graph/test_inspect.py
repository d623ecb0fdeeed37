"""python -m opbridge inspect"""

import json
import subprocess
import sys

import pytest

import opbridge
from opbridge.__main__ import main
from support.graphs import Graph, export, scaling_graph, write_files

VECTOR = {"shape": [3], "dtype": "float32"}


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        main(["inspect", *map(str, arguments)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


def test_a_graph_and_its_params_need_no_kernels(inspect, tmp_path):
    files = write_files(tmp_path, *scaling_graph())
    graph = inspect(files["path"], "--json")
    assert (graph["nodes"], graph["kernel_nodes"], graph["storage_bytes"]) == (6, 3, 72)
    assert graph["inputs"] == [VECTOR | {"name": n} for n in ("x", "layer.0.weight", "gain")]
    assert graph["outputs"] == [VECTOR | {"name": "multiply"}]
    assert inspect(files["params"], "--json")["tensors"] == graph["inputs"][1:]


def test_an_export_and_a_bundle_tell_inputs_from_weights(inspect, tmp_path):
    library = export(tmp_path, *scaling_graph())
    opbridge.load_graph(library).save(tmp_path / "net.opb")
    for path, kind in [(library, "module"), (tmp_path / "net.opb", "bundle")]:
        summary = inspect(path)
        assert summary.startswith(f"kind: {kind}\n")
        assert "inputs (1):\n  x: float32[3]\n" in summary
        assert "tensors (2):\n  layer.0.weight: float32[3]\n" in summary


def test_a_module_lists_its_signatures(inspect):
    bundled = opbridge.plugin_path().replace("libopbridge.so", "opbridge_ops.so")
    assert "  rms_norm(x: T[..., D]" in inspect(bundled)


def test_dot_draws_edges_and_escapes_names(inspect, tmp_path):
    graph = Graph()
    text = graph.json(graph.call("add_one", graph.argument('a"b\\', [2])))
    assert inspect(write_files(tmp_path, text)["path"], "--dot").splitlines() == [
        "digraph {",
        r'  n0 [label="a\"b\\", shape=ellipse];',
        '  n1 [label="add_one", shape=box];',
        '  n0 -> n1 [label="float32[2]"];',
        '  out0 [label="output 0", shape=plaintext];',
        '  n1 -> out0 [label="float32[2]"];',
        "}",
    ]
    with pytest.raises(SystemExit, match="no graph that --dot can draw"):
        inspect(tmp_path / "graph.params", "--dot")


def test_a_bad_file_gives_one_line_and_a_failure(tmp_path):
    (tmp_path / "bad.json").write_text('{"nodes": [{"op": 3}]}')
    command = [sys.executable, "-m", "opbridge", "inspect", "bad.json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "bad.json: nodes[0].op should be a string.\n"
