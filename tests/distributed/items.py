"""A dataset in a module that spawned workers can import."""

import torch


class Items(torch.utils.data.Dataset):
    def __init__(self, op, graph):
        self.op, self.graph = op, graph

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x = torch.linspace(index, 5, 256 * 256).view(256, 256)
        with torch.no_grad():
            return self.graph(self.op(x, x))
