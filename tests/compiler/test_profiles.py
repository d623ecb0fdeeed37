"""What `profile` and `explain` tell people."""

import json

import pytest
import torch
from torch import nn

import opbridge


@pytest.fixture(scope="module")
def report():
    block = nn.Sequential(nn.Linear(300, 300), nn.LayerNorm(300), nn.Tanh())
    model = nn.Sequential(block, nn.Linear(300, 100))
    x = torch.randn(50, 300)
    return opbridge.compile(model, x).profile(x)


def test_totals_come_slowest_first_and_add_up(report):
    by_op, by_module = report.by_op(), report.by_module()
    for totals in by_op, by_module:
        assert list(totals.values()) == sorted(totals.values(), reverse=True)
    assert sum(by_op.values()) == pytest.approx(report.seconds)
    assert len(by_op) == 2
    assert by_module.keys() == {"", "0", "0.0", "0.1", "0.2", "1"}
    assert by_module["0"] == pytest.approx(sum(by_module[f"0.{at}"] for at in range(3)))
    assert by_module[""] == pytest.approx(by_module["0"] + by_module["1"])
    assert "(the model)" in repr(by_module).splitlines()[1]


def test_a_chrome_trace_has_the_nodes_end_to_end(report, tmp_path):
    report.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [node.name for node in report.nodes]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(report.seconds * 1e6)
    assert events[1]["args"]["modules"] == ["0.1", "0.2"]
    with pytest.raises(RuntimeError, match="absent"):
        report.export_chrome_trace(tmp_path / "absent" / "trace.json")


def test_explain_counts_launches_and_bytes():
    x, ids = torch.randn(1000, 8), torch.arange(5)
    net = opbridge.compile(lambda x, ids: (x[ids] * x[0]).cumsum(0), (x, ids))
    kernel, call = ids.nbytes + (5 + 1 + 5) * 32, 2 * 5 * 32
    assert f"2 launches, {kernel + call} bytes moved" in net.explain()
