"""The values that change from one step to the next.

They are updated in place between steps. A step therefore has no branch on the step number, and a
CUDA graph can replay it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fwdfwd.core import rng
from fwdfwd.optim.optimizers import Scalar


class Progress(NamedTuple):
    """Step number `step` of `steps`, from 0. A refit of the readout counts its steps anew."""

    step: int
    steps: int
    is_refit: bool = False

    @property
    def fraction(self) -> float:
        return self.step / self.steps


class Phase(NamedTuple):
    """Consecutive `steps` that train the same layers. A layer's schedules span its phase."""

    trainable_layers: range
    steps: range


class StepState:
    """What a step may read besides its batch and the method's own tensors.

    Attributes:
        phase: The current phase.
        factors: Each schedule's current value, by name. "learning_rate" is for the layers.
        on_device: Whether the factors are tensors on `device`, as a CUDA graph needs.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self.device = device
        self.on_device = False
        self.phase = Phase(range(0), range(0))
        self.factors: dict[str, Scalar] = {}
        self.generators: dict[str, torch.Generator] = {}
        self.step = 0

    def get_generator(self, purpose: str) -> torch.Generator:
        """Return a generator on the device, seeded from (seed, `purpose`, step)."""
        if purpose not in self.generators:
            generator = rng.make_generator(self.seed, purpose, self.step, self.device)
            self.generators[purpose] = generator
        return self.generators[purpose]

    def update(self, step: int, phase: Phase, factors: dict[str, float]) -> None:
        """Prepare for step number `step`."""
        self.step = step
        self.phase = phase
        for purpose, generator in self.generators.items():
            generator.manual_seed(rng.derive_seed(self.seed, purpose, step))
        if not self.on_device:
            self.factors = dict(factors)
            return
        for name, value in factors.items():
            if isinstance(factor := self.factors.get(name), Tensor):
                factor.fill_(value)
            else:
                self.factors[name] = torch.full((), float(value), device=self.device)
