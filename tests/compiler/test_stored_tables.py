"""A loaded graph reads a large embedding table from its file, as rows are needed."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import opbridge

ROWS = 30_000


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = nn.Sequential(nn.Embedding(ROWS, 333), nn.LayerNorm(333)).requires_grad_(False)
    shapes = [{0: torch.export.Dim("n", min=2)}]
    path = tmp_path_factory.mktemp("tables") / "net.opb"
    opbridge.compile(model, torch.tensor([[1, 2], [3, 4]]), shapes, freeze=True).save(path)
    return model, path


@pytest.fixture
def own_file(saved, tmp_path):
    (tmp_path / "net.opb").write_bytes(saved[1].read_bytes())
    return tmp_path / "net.opb"


def resident_bytes():
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_only_the_rows_that_are_used_take_memory(saved):
    model, path = saved
    ids = torch.tensor([[0, ROWS - 1], [6, 12_345]])
    before = resident_bytes()
    nets = [opbridge.load_graph(path) for _ in range(4)]
    results = [net(ids) for net in nets]
    assert resident_bytes() - before < path.stat().st_size
    torch.testing.assert_close(results, [model(ids)] * 4)
    with pytest.raises(IndexError):
        nets[0](ids + 1)


def test_threads_share_the_rows_and_the_file_may_be_replaced(saved, own_file):
    net = opbridge.load_graph(own_file)
    net.save(own_file)
    own_file.unlink()
    batches = [torch.randint(ROWS, (2, 500)).t() for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(net, batches)), list(map(saved[0], batches)))


@pytest.mark.parametrize("share", [0, 1])
def test_a_file_that_is_overwritten_changes_no_result(saved, own_file, share):
    net, ids = opbridge.load_graph(own_file), torch.tensor([[0, 1], [2, 3]])
    net(ids)
    own_file.write_bytes(bytes(share * own_file.stat().st_size))
    torch.testing.assert_close(net(ids), saved[0](ids))
    with pytest.raises(RuntimeError, match="has been overwritten"):
        net(ids + 20_000)
