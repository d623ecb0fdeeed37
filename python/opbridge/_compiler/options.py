"""The choices that ``opbridge.compile`` takes."""

import dataclasses

import torch

_NARROW_DTYPES = {"bfloat16": torch.bfloat16, "int8": torch.int8}
_CHOICES = (
    "The choices are None or 'float32', which keep the model's own dtypes, and for one frozen "
    "graph on the CPU, 'bfloat16' and 'int8'."
)


@dataclasses.dataclass(frozen=True)
class Options:
    freeze: bool
    precision: str | None
    cuda_graph: bool

    def __post_init__(self) -> None:
        if self.precision not in (None, "float32", *_NARROW_DTYPES):
            raise ValueError(
                f"opbridge.compile: there is no precision {self.precision!r}. {_CHOICES}"
            )
        if self.narrow_dtype is not None and not self.freeze:
            raise self.refusal("the weights are live, since freeze=True was not given")

    @property
    def narrow_dtype(self) -> torch.dtype | None:
        return _NARROW_DTYPES.get(self.precision or "")

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"opbridge.compile: it cannot use precision {self.precision!r}: {cause}. {_CHOICES}"
        )
