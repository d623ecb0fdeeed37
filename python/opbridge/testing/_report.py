"""What `check_op` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Skip(NamedTuple):
    what: str
    why: str


@dataclass(frozen=True)
class Report:
    """What ``check_op`` checked, and what it did not. Print it to read it."""

    op: str
    devices: tuple[str, ...]
    dtypes: tuple[str, ...]
    #: The calls that were compared with the reference.
    cases: int
    #: For each order, the inputs and incoming gradients whose derivatives were compared.
    derivatives: Mapping[int, tuple[str, ...]]
    #: Whether the promise of ``@rowwise`` was tested.
    rowwise: bool
    #: The devices on which ``torch.library.opcheck`` ran.
    opcheck: tuple[str, ...]
    skipped: tuple[Skip, ...]

    def __str__(self) -> str:
        orders = (f"order {n} for {', '.join(names)}" for n, names in self.derivatives.items())
        rows = [
            ("devices", ", ".join(self.devices)),
            ("dtypes", ", ".join(self.dtypes)),
            ("derivatives", "; ".join(orders)),
            ("memory guards", "tensors and workspaces of kernels"),
            ("rowwise", "checked" if self.rowwise else ""),
            ("opcheck", ", ".join(self.opcheck)),
            *(("skipped", f"{what}: {why}") for what, why in self.skipped),
        ]
        lines = (f"\n  {title:15}{text or 'not checked'}" for title, text in rows)
        return f"{self.op} passed {self.cases} cases{''.join(lines)}"


class Tally:
    """A report in the making."""

    def __init__(self) -> None:
        self.devices: list[str] = []
        self.dtypes: list[str] = []
        self.cases = 0
        self.derivatives: dict[int, list[str]] = {}
        self.rowwise = False
        self.opcheck: list[str] = []
        self.skipped: list[Skip] = []

    def report(self, op: str) -> Report:
        return Report(
            op=op,
            devices=tuple(dict.fromkeys(self.devices)),
            dtypes=tuple(sorted(set(self.dtypes))),
            cases=self.cases,
            derivatives={n: tuple(dict.fromkeys(names)) for n, names in self.derivatives.items()},
            rowwise=self.rowwise,
            opcheck=tuple(dict.fromkeys(self.opcheck)),
            skipped=tuple(dict.fromkeys(self.skipped)),
        )
