"""Ops and compiled graphs in a DataLoader's workers."""

import pytest
import torch
from torch import nn

import opbridge
from distributed.items import Items


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_match_the_parent_that_ran_in_parallel(start_method):
    graph = opbridge.compile(nn.Sequential(nn.Linear(256, 256), nn.Tanh()), torch.ones(256, 256))
    items = Items(opbridge.ops.swiglu, graph)
    expected = [items[index] for index in range(len(items))]
    loader = torch.utils.data.DataLoader(
        items, None, num_workers=2, multiprocessing_context=start_method, timeout=300
    )
    batches = iter(loader)
    workers = list(batches._workers)
    torch.testing.assert_close(list(batches), expected)
    assert [worker.exitcode for worker in workers] == [0, 0]
