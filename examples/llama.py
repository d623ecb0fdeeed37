"""A small LLaMA-style model that runs on plain PyTorch or on opbridge's bundled ops."""

import pydoc_data.topics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opbridge

VOCABULARY = 256


@dataclass(frozen=True)
class Ops:
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    rope: Callable[[Tensor, Tensor, Tensor], Tensor]
    cross_entropy: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[[Iterable[nn.Parameter], float], torch.optim.Optimizer]


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


PYTORCH = Ops(
    rms_norm=lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    swiglu=lambda gate, up: F.silu(gate) * up,
    rope=_rope,
    cross_entropy=F.cross_entropy,
    optimizer=torch.optim.AdamW,
)
OPBRIDGE = Ops(
    rms_norm=opbridge.ops.rms_norm,
    swiglu=opbridge.ops.swiglu,
    rope=opbridge.ops.rope,
    cross_entropy=opbridge.ops.cross_entropy,
    optimizer=opbridge.optim.AdamW,
)


class Block(nn.Module):
    def __init__(self, ops: Ops, width: int, head_width: int) -> None:
        super().__init__()
        self.ops = ops
        self.head_width = head_width
        hidden = 32 * round(width / 12)
        self.attention_norm = nn.Parameter(torch.ones(width))
        self.mlp_norm = nn.Parameter(torch.ones(width))
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(width, hidden, False) for _ in range(2))
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.ops.rms_norm(x, self.attention_norm, 1e-6)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = self.ops.rope(query, cos, sin), self.ops.rope(key, cos, sin)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        normed = self.ops.rms_norm(x, self.mlp_norm, 1e-6)
        result: Tensor = x + self.down(self.ops.swiglu(self.gate(normed), self.up(normed)))
        return result


class Llama(nn.Module):
    """Takes bytes and the bytes that follow them, and returns the loss."""

    cos: Tensor
    sin: Tensor

    def __init__(self, ops: Ops, width: int = 128, depth: int = 4, head_width: int = 32) -> None:
        super().__init__()
        self.ops = ops
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(ops, width, head_width) for _ in range(depth))
        self.norm = nn.Parameter(torch.ones(width))
        self.head = nn.Linear(width, VOCABULARY, False)
        speeds = 10_000 ** -torch.arange(0, 1, 2 / head_width)
        angles = torch.outer(torch.arange(1024.0), speeds).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(tokens)
        length = tokens.shape[1]
        for block in self.blocks:
            x = block(x, self.cos[:length], self.sin[:length])
        logits = self.head(self.ops.rms_norm(x, self.norm, 1e-6))
        return self.ops.cross_entropy(logits.flatten(0, 1), targets.flatten())


def reference_manual() -> str:
    """The language reference that every Python installation carries for help()."""
    return "\n".join(pydoc_data.topics.topics.values())


def batches(size: int = 16, length: int = 128) -> Iterator[tuple[Tensor, Tensor]]:
    """The same endless sequence on every call."""
    windows = torch.tensor(list(reference_manual().encode())).unfold(0, length + 1, 1)
    random = torch.Generator().manual_seed(0)
    while True:
        rows = windows[torch.randint(len(windows), [size], generator=random)]
        yield rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def trainer(
    ops: Ops, wrap: Callable[[Llama], Callable[..., Tensor]] = lambda model: model
) -> Callable[[], float]:
    """A function that takes one training step of a new model, and returns the loss."""
    torch.manual_seed(0)
    model = Llama(ops)
    optimizer = ops.optimizer(model.parameters(), 3e-3)
    forward, data = wrap(model), batches()

    def step() -> float:
        loss = forward(*next(data))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
