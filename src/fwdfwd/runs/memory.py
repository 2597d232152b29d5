"""Rejects a network that cannot fit in memory, before the kernel kills the process for it."""

import contextlib
import math
import os
from itertools import pairwise
from pathlib import Path

from fwdfwd.errors import InsufficientMemoryError
from fwdfwd.methods.settings import Settings

CGROUP_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def check_memory(settings: Settings) -> None:
    """Compare a lower bound, the float32 hidden weights and optimizer state, with the limit."""
    if not settings.uses_widths:
        return
    weight_count = sum(inputs * outputs for inputs, outputs in pairwise(settings.widths))
    copy_count = 3 if settings.optimizer == "adam" else 2
    required_bytes = 4 * copy_count * weight_count
    limit_bytes = get_memory_limit()
    if required_bytes > limit_bytes:
        raise InsufficientMemoryError(
            f"widths = {settings.widths} needs over {required_bytes / 1e9:,.1f} GB of memory for "
            f"weights and optimizer state, and the limit is {limit_bytes / 1e9:,.1f} GB. "
            "Reduce widths."
        )


def get_memory_limit() -> float:
    """Return the bytes of physical memory or the container's limit, or infinity if unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in CGROUP_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # The content is "max" without a limit.
            limits.append(int(Path(path).read_text()))
    return min(limits)
