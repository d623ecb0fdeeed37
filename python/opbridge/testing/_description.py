"""What is known about an op before it is called."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opbridge._op import op_named
from opbridge.testing._cases import Case, Parameter

Sample = Sequence[Any] | Mapping[str, Any] | Tensor


@dataclass(frozen=True)
class Variant:
    device: str
    #: A dtype variable that is missing here keeps the sample's dtype.
    dtypes: Mapping[str, str]


@dataclass(frozen=True)
class Description:
    name: str
    inputs: Mapping[str, Parameter]
    outputs: Mapping[str, Parameter]
    rowwise: bool
    variants: Sequence[Variant]
    formula: Callable[..., Any] | None

    @property
    def has_gradients(self) -> bool:
        return any(parameter.has_gradient for parameter in self.inputs.values())

    def backward(self) -> "Description | None":
        try:
            return describe(f"{self.name}_backward", is_link=True)
        except RuntimeError:
            return None

    def read(self, sample: Sample) -> Case:
        values = [sample] if isinstance(sample, Tensor) else sample
        named = values if isinstance(values, Mapping) else zip(self.inputs, values, strict=False)
        arguments = dict(named)
        if len(arguments) < len(values) or arguments.keys() - self.inputs:
            raise TypeError(
                f"check_op: a sample does not fit {self.name}({', '.join(self.inputs)}). "
                "Give a tuple of its arguments, or a dict of them by name."
            )
        return Case(self.inputs, arguments, by_name=isinstance(values, Mapping))


def describe(name: str, wanted: Collection[str] = (), is_link: bool = False) -> Description:
    """Each gradient from a formula takes a compile for each dtype. So beside a declared backward,
    only those that are ``wanted`` count, and none of a backward's own do."""
    facts = json.loads(torch.ops.opbridge._describe(name))
    formula = vars(op_named(*name.split("::"))).get("_reference")
    is_declared = any(item["has_gradient"] for item in facts["inputs"])
    supplies = formula is not None and not is_link
    differentiates_all = (supplies and not is_declared) or _has_python_backward(name)

    def parameters(items: list[dict[str, Any]]) -> dict[str, Parameter]:
        found = [Parameter(**item) for item in items]
        for at, p in enumerate(found):
            if differentiates_all or (supplies and (p.name in wanted or items is facts["outputs"])):
                found[at] = replace(p, has_gradient=not (p.nograd or p.mut))
        return {parameter.name: parameter for parameter in found}

    variants = [Variant(item["device"], item["dtypes"]) for item in facts["variants"]]
    inputs, outputs = parameters(facts["inputs"]), parameters(facts["outputs"])
    return Description(name, inputs, outputs, facts["rowwise"], variants, formula)


def _has_python_backward(name: str) -> bool:
    keys = "Autograd", "AutogradCPU", "AutogradCUDA"
    return any(f"{name.replace('::', '/')}/{key}" in torch.library._impls for key in keys)
