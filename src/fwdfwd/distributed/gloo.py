"""Creates a gloo process group. This is the package's only use of a private distributed API."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fwdfwd.errors import LinkError

CONNECT_TIMEOUT = timedelta(seconds=50)
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
LOOPBACK_INTERFACES = "lo", "lo0"  # On Linux, and on macOS and BSD.


def create_gloo_group(store: Any, rank: int, process_count: int, is_local: bool) -> Any:
    """Connect to the other processes, and return the `ProcessGroupGloo`.

    Args:
        store: A `torch.distributed.Store` that all processes share.
        rank: This process's index.
        process_count: The number of processes.
        is_local: Whether to bind to loopback only.
    """
    group_class: Any = dist.ProcessGroupGloo
    try:
        if not is_local:
            return group_class(store, rank, process_count, CONNECT_TIMEOUT)
        if (options := _create_loopback_options(group_class)) is not None:
            return group_class(store, rank, process_count, options)
        with _use_loopback_interface():
            return group_class(store, rank, process_count, CONNECT_TIMEOUT)
    except RuntimeError as error:
        message = f"Process {rank} cannot connect to the others."
        if not is_local:
            message += f" On each machine, set {INTERFACE_VARIABLE} to the interface to use."
        cause = str(error).partition("\n")[0][:300]
        raise LinkError(f"{message} PyTorch reports: {cause}") from None


def _create_loopback_options(group_class: Any) -> Any:
    """Return private options that bind to 127.0.0.1, or None if PyTorch no longer has them.

    Unlike the public environment variable, they need no interface name and change no global state.
    """
    try:
        options = group_class._Options()
        options._devices = [group_class.create_device(hostname="127.0.0.1")]
        options._timeout = CONNECT_TIMEOUT
    except (AttributeError, TypeError):
        return None
    return options


@contextlib.contextmanager
def _use_loopback_interface() -> Iterator[None]:
    """Select the loopback interface through gloo's environment variable, within the block."""
    names = [name for _, name in socket.if_nameindex() if name in LOOPBACK_INTERFACES]
    if not names:
        raise LinkError(
            f"This machine has no loopback interface named {' or '.join(LOOPBACK_INTERFACES)}. "
            "Train with processes=1."
        )
    previous_value = os.environ.get(INTERFACE_VARIABLE)
    os.environ[INTERFACE_VARIABLE] = names[0]
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop(INTERFACE_VARIABLE, None)
        else:
            os.environ[INTERFACE_VARIABLE] = previous_value
