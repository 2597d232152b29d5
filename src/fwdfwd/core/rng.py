"""Randomness as a function of (seed, purpose, step).

No generator carries state from one step to the next, so a resumed run draws the same values as an
uninterrupted one. A purpose string determines a random stream: renaming it changes results.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, step: int = 0) -> int:
    """Return a 56-bit seed that is independent of those for other purposes and steps."""
    digest = hashlib.blake2b(f"{seed}/{purpose}/{step}".encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def make_generator(
    seed: int, purpose: str, step: int = 0, device: torch.device | str = "cpu"
) -> torch.Generator:
    """Return a new generator on `device`, seeded by `derive_seed`."""
    return torch.Generator(device).manual_seed(derive_seed(seed, purpose, step))


def seed_global_rng(seed: int, purpose: str, step: int = 0) -> None:
    """Seed the global generators of PyTorch, NumPy and Python. Call it in `fork_global_rng`."""
    derived_seed = derive_seed(seed, purpose, step)
    torch.default_generator.manual_seed(derived_seed)
    for index in _get_initialised_gpus():
        torch.cuda.default_generators[index].manual_seed(derived_seed)
    np.random.seed(derived_seed % 2**32)
    random.seed(derived_seed)


@contextmanager
def fork_global_rng(seed: int, purpose: str, step: int = 0, enabled: bool = True) -> Iterator[None]:
    """Seed the global generators for user code, and restore their state on exit."""
    if not enabled:
        yield
        return
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    with torch.random.fork_rng(_get_initialised_gpus(), device_type="cuda"):
        seed_global_rng(seed, purpose, step)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def _get_initialised_gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
