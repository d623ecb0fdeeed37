"""The layers that can be swapped, and what differs between the families."""

from opbridge._patching.head import Loss
from opbridge._patching.layers import GatedMlp, Norm
from opbridge._patching.rotary import Rotary
from opbridge._patching.swap import Swap

_LLAMA: dict[str, Swap] = {
    "RMSNorm": Norm(eps="variance_epsilon", offset=0.0, promotes=True),
    "MLP": GatedMlp(inputs=("gate_proj", "up_proj"), activation="act_fn"),
    "Attention": Rotary(is_partial=False),
    "ForCausalLM": Loss(softcap=None),
}
_GEMMA = _LLAMA | {
    "RMSNorm": Norm(eps="eps", offset=1.0, promotes=False),
    "ForCausalLM": Loss(softcap="final_logit_softcapping"),
}
_PHI = _LLAMA | {
    "MLP": GatedMlp(inputs=("gate_up_proj",), activation="activation_fn"),
    "Attention": Rotary(is_partial=True),
}
FAMILIES = {
    "Llama": _LLAMA,
    "Mistral": _LLAMA,
    "Qwen2": _LLAMA,
    "Qwen3": _LLAMA,
    "Gemma2": _GEMMA,
    "Gemma3": _GEMMA | {"ForConditionalGeneration": Loss(softcap=None)},
    "Phi3": _PHI,
}

#: By the module and the name of a class.
_SWAPS = {
    (f"transformers.models.{family.lower()}.modeling_{family.lower()}", family + role): swap
    for family, roles in FAMILIES.items()
    for role, swap in roles.items()
}
#: How the names of such classes end, in any family.
ROLES = tuple({role for roles in FAMILIES.values() for role in roles})


def swap_for(layer: type) -> Swap | None:
    return _SWAPS.get((layer.__module__, layer.__name__))
