"""What ``patch`` did."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PatchReport:
    """Each dict is keyed by names from ``model.named_modules()``."""

    #: The op that each swapped layer now runs.
    swapped: dict[str, str]
    #: Why each of the others was left alone.
    left_alone: dict[str, str]
    _classes: dict[str, str]

    def __repr__(self) -> str:
        outcomes = self.swapped | {
            name: f"left alone: {why}" for name, why in self.left_alone.items()
        }
        counts = collections.Counter((kind, outcomes[name]) for name, kind in self._classes.items())
        return _table([(kind, str(count), outcome) for (kind, outcome), count in counts.items()])


def _table(rows: Sequence[tuple[str, str, str]]) -> str:
    rows = [("Layer", "Count", "Now"), *rows]
    width = max(len(kind) for kind, _, _ in rows)
    return "\n".join(f"{kind:{width}}  {count:>5}  {outcome}" for kind, count, outcome in rows)
