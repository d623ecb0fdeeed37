"""The loss head in PyTorch's own ops, for what a sweep cannot do. It holds the whole logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opbridge._formulas.bundled import picked_log_probs
from opbridge._losses.sweep import Head, Settings
from opbridge._modes import without_autocast


def plain_rows(head: Head, target: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Each row's smoothed log-probability and its entropy."""
    counts = target != settings.ignore_index
    hidden, weight = head.hidden.where(counts[:, None], 0), head.weight
    bias = None if head.bias is None else head.bias.to(settings.dtype)
    with without_autocast():
        products = F.linear(hidden.to(settings.dtype), weight.to(settings.dtype), bias)
    logits = products.to(settings.wide) * settings.scale
    if settings.softcap is not None:
        logits = torch.tanh(logits / settings.softcap) * settings.softcap
    every = logits.log_softmax(-1)
    entropy = -(every.exp() * every.where(every != -torch.inf, 0)).sum(-1)
    picked = picked_log_probs(every, target, settings.ignore_index, settings.label_smoothing)
    return picked, entropy.where(counts, 0)
