"""opbridge.compile on a GPU, with and without cuda_graph, beside eager and Inductor."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch

import opbridge
from compiled_graphs import Case, large_cases, small_cases
from harness import Work, compare, print_machine, print_table


def row(case: Case, replays: bool) -> list[object]:
    """Inputs take turns between two places, as a user's would, so each replay must copy them."""
    model = case.model.cuda().eval()
    batches = [[torch.randn(shape, device="cuda") for shape in case.shapes] for _ in range(2)]
    torch.compiler.reset()
    nets: dict[str, Callable[..., Any]] = {
        "opbridge": opbridge.compile(model, batches[0]),
        "eager": model,
        "Inductor": torch.compile(
            model, dynamic=False, mode="reduce-overhead" if replays else None
        ),
    }
    if replays:
        nets["replayed"] = opbridge.compile(model, batches[0], cuda_graph=True)
    for net, inputs in itertools.product(nets.values(), batches * 2):
        torch.testing.assert_close(net(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)

    def in_turns(net: Callable[..., Any]) -> Work:
        turns = itertools.cycle(batches)
        return lambda: net(*next(turns))

    works = {name: in_turns(net) for name, net in nets.items()}
    times = compare(works, rounds=9, synchronize=torch.cuda.synchronize)
    return [case.name, *(seconds * 1e6 for seconds in times.values())]


def main() -> None:
    warnings.simplefilter("ignore")
    print_machine()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print_table(
        "Batch 1: a whole call from Python (us)",
        ["Graph", "opbridge", "eager", "Inductor, reduce-overhead", "opbridge, cuda_graph"],
        (row(case, replays=True) for case in small_cases()),
    )
    # Sixteen times the rows, so that the tensors do not fit in the cache.
    taller = (
        Case(case.name, case.model, [[16 * rows, *rest] for rows, *rest in case.shapes])
        for case in large_cases()
    )
    print_table(
        "About 32M elements (us)",
        ["Graph", "opbridge", "eager", "Inductor"],
        (row(case, replays=False) for case in taller),
    )


if __name__ == "__main__":
    main()
