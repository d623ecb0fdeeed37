"""The swap for the language model's head and its loss.

The model's own forward runs, with a stand-in as `self`. The stand-in's head keeps the hidden states
and gives logits for no classes, and its loss function is the fused op.
"""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss import loss_utils

from opbridge import ops
from opbridge._patching.missing_logits import MissingLogits
from opbridge._patching.probe import Probe, miniature
from opbridge._patching.swap import (
    Forward,
    IsSwapped,
    LeftAloneError,
    Swap,
    has_kernels,
    is_watched,
)


@dataclass(frozen=True)
class Loss(Swap):
    #: The setting of the model's config that holds it.
    softcap: str | None

    def relies_on(self, owner: Any) -> list[tuple[Any, str]]:
        losses = [(loss_utils, name) for name in ("ForCausalLMLoss", "fixed_cross_entropy")]
        return [(nn.Linear, "forward"), (F, "cross_entropy"), *losses]

    def replace(self, owner: Any, is_swapped: IsSwapped) -> Forward:
        theirs, softcap = owner.forward, self.softcap
        position = list(inspect.signature(theirs).parameters).index("labels") - 1

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            labels = args[position] if position < len(args) else kwargs.get("labels")
            trains = labels is not None and self.training and torch.is_grad_enabled()
            if not (trains and is_swapped(self) and _can_fuse(self)):
                return owner.forward(self, *args, **kwargs)
            stand_in = _StandIn(self, None if softcap is None else getattr(self.config, softcap))
            output = theirs(stand_in, *args, **kwargs)
            if isinstance(output, tuple):
                return output[0], MissingLogits(), *output[2:]
            output["logits"] = MissingLogits()
            return output

        return forward

    def verify(self, layer: Any, theirs: Forward, ours: Forward) -> str:
        if reason := _objection(layer):
            raise LeftAloneError(reason)
        probe = Probe()
        # The last logits are large enough for a softcap to matter.
        hidden = probe.leaf(probe.noise(2, 4, 8) * torch.tensor([[[0.5]], [[3]]]))
        head = probe.linear(8, 11, bias=layer.lm_head.bias is not None)
        twin = miniature(
            layer, model=_Body(hidden), lm_head=head, config=copy.deepcopy(layer.config)
        )
        twin.vocab_size = twin.config.get_text_config().vocab_size = 11
        labels = torch.tensor([[3, 10, -100, 0], [-100, 7, 7, 1]])
        their_loss, our_loss = map(_only_loss, (theirs, ours))
        for options in {}, {"num_items_in_batch": 9}, {"shift_labels": labels.flip(1)}:
            probe.compare(their_loss, our_loss, twin, labels=labels, **options)
        return "linear_cross_entropy"


def _only_loss(forward: Forward) -> Forward:
    return lambda *args, **kwargs: forward(*args, return_dict=True, **kwargs).loss


def _objection(model: Any) -> str | None:
    head = model.lm_head
    if type(head) is not nn.Linear:
        return (
            f"its head is not a plain nn.Linear, but {type(head).__module__}.{type(head).__name__}"
        )
    if is_watched(head):
        return "its head has hooks"
    if model.loss_function is not loss_utils.ForCausalLMLoss:
        return "it has a loss function of its own"
    return None


def _can_fuse(model: Any) -> bool:
    # DataParallel would try to gather the logits of its replicas.
    if _objection(model) is not None or getattr(model, "_is_replica", False):
        return False
    weight = model.lm_head.weight
    return has_kernels(weight) and type(weight) in (nn.Parameter, Tensor)


class _StandIn:
    def __init__(self, model: Any, softcap: float | None) -> None:
        self._model, self._softcap = model, softcap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden
        return hidden.new_empty((*hidden.shape[:-1], 0))

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        head, hidden = self._model.lm_head, self._hidden.flatten(0, -2)
        if vocab_size != head.weight.shape[0]:
            raise ValueError(
                f"opbridge.patch: the model has a vocab_size of {vocab_size}, but its head has "
                f"{head.weight.shape[0]} rows. Use resize_token_embeddings() to change both."
            )
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        loss: Tensor = ops.linear_cross_entropy(
            hidden,
            head.weight,
            shift_labels.flatten().to(hidden.device),
            head.bias,
            reduction="mean" if num_items_in_batch is None else "sum",
            ignore_index=ignore_index,
            softcap=self._softcap,
        ).float()
        if isinstance(num_items_in_batch, Tensor):
            return loss / num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


class _Body(nn.Module):
    """Stands for the layers below the head, and for their output."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()
        self.last_hidden_state = hidden

    def forward(self, *_: Any, **__: Any) -> Any:
        return _Output(self.last_hidden_state)


class _Output(tuple[Tensor]):
    def __new__(cls, hidden: Tensor) -> "_Output":
        return super().__new__(cls, [hidden])

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
