"""Fits a small force field to the energies and forces of Lennard-Jones clusters, and plots the fit.

The forces are the energy's derivative, so training on them needs second derivatives. The one custom
op is a formula, and the whole model, with its inner derivative, is one compiled graph.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import opbridge

ATOMS, BASES, CUTOFF, BATCH = 8, 16, 2.5, 32
#: Every ordered pair of atoms.
FIRST, SECOND = (1 - torch.eye(ATOMS)).nonzero().t().contiguous()


@opbridge.formula(
    "(r: T[B, E], atom: int64[E], atoms: int, centres: T[K], cutoff: float) -> (y: T[B, atoms, K])",
    namespace="force_field",
)
def neighbourhood(r: Tensor, atom: Tensor, atoms: int, centres: Tensor, cutoff: float) -> Tensor:
    """For each atom, a smooth count of its neighbours near each of the distances in ``centres``."""
    fade = torch.where(r < cutoff, torch.cos(r * (torch.pi / cutoff)) + 1, 0)
    near = torch.exp(-30 * (r.unsqueeze(-1) - centres).square()) * fade.unsqueeze(-1)
    return near.new_zeros(r.shape[0], atoms, centres.shape[0]).index_add(1, atom, near)


def distances(positions: Tensor) -> Tensor:
    return (positions[:, FIRST] - positions[:, SECOND]).square().sum(-1).sqrt()


def with_forces(energy_of: Callable[[Tensor], Tensor], positions: Tensor) -> tuple[Tensor, Tensor]:
    positions = positions.detach().requires_grad_()
    energy = energy_of(distances(positions))
    return energy, -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def clusters(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Shaken cubes of atoms: their positions, energies and forces."""
    corners = torch.cartesian_prod(*[torch.tensor([0.0, 1.2])] * 3)
    positions = corners + 0.2 * (torch.rand(count, ATOMS, 3) - 0.5)
    energy, forces = with_forces(lambda r: 2 * (r**-12 - r**-6).sum(1), positions)
    return positions, energy.detach(), forces.detach()


class ForceField(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(0.9, CUTOFF, BASES))
        self.per_atom = nn.Sequential(nn.Linear(BASES, 32), nn.SiLU(), nn.Linear(32, 1))

    def energy(self, r: Tensor) -> Tensor:
        energies: Tensor = self.per_atom(neighbourhood(r, FIRST, ATOMS, self.centres, CUTOFF))
        return energies.sum((1, 2))

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return with_forces(self.energy, positions)


def train(net: nn.Module, steps: int) -> list[float]:
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        positions, energy, forces = clusters(BATCH)
        predicted = net(positions)
        loss = (predicted[0] - energy).square().mean() / ATOMS + (
            predicted[1] - forces
        ).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def plot(path: Path, losses: list[float], true: list[Tensor], predicted: list[Tensor]) -> None:
    figure, (curve, *parities) = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    curve.semilogy(losses)
    curve.set(xlabel="Step", ylabel="Loss", title="Training")
    for axes, name, x, y in zip(parities, ("Energies", "Forces"), true, predicted, strict=True):
        axes.axline((float(x.mean()),) * 2, slope=1, color="lightgrey", zorder=0)
        axes.scatter(x.flatten(), y.flatten(), s=6)
        axes.set(xlabel="Lennard-Jones", ylabel="Predicted", title=f"{name} of new clusters")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", type=Path, default=Path("force_field.png"))
    options = parser.parse_args()
    torch.manual_seed(0)
    positions, *true = clusters(BATCH)
    net = opbridge.compile(ForceField(), positions)

    start = time.perf_counter()
    losses = train(net, options.steps)
    print(f"{options.steps} steps took {time.perf_counter() - start:.1f} s, compiling included.")
    with torch.no_grad():
        predicted = list(net(positions))
    for name, x, y in zip(("energies", "forces"), true, predicted, strict=True):
        error = (x - y).square().mean().sqrt() / x.std()
        print(f"The error of the {name} is {error:.1%} of their spread.")
    plot(options.plot, losses, true, predicted)
    print(f"The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
