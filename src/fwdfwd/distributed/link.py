"""Messages between processes, each a JSON header and some tensors. Nothing is ever unpickled."""

import contextlib
import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fwdfwd.distributed.gloo import create_gloo_group
from fwdfwd.errors import LinkError

HEARTBEAT_TIMEOUT = timedelta(seconds=30)
TRANSFER_TIMEOUT = timedelta(days=20)  # A job may take any time. Heartbeats detect a failure.
HEARTBEAT_SECONDS = 2
QUEUED_HEARTBEATS = 150
CHUNK_BYTES = 8 << 20  # A heartbeat is queued behind at most this much data.
DATA_TAG, HEARTBEAT_TAG, UNUSED_TAG = range(3)


class Transfer(NamedTuple):
    """An asynchronous send or receive, by gloo if `is_cpu` and otherwise by NCCL."""

    work: Any
    is_cpu: bool


class Message(NamedTuple):
    """A message to or from the rank `peer`. Its `tensors` are valid once its `transfers` finish."""

    header: Any
    tensors: list[Tensor]
    peer: int
    transfers: list[Transfer]


class Link:
    """A process's connections to the others. CUDA tensors go by NCCL, and all else by gloo.

    Args:
        store: A `torch.distributed.Store` that all processes share.
        rank: This process's index.
        process_count: The number of processes. They form a ring, in order of rank.
        is_local: Whether all are on this machine, so that sockets bind to loopback only.
    """

    def __init__(self, store: Any, rank: int, process_count: int, is_local: bool) -> None:
        self.store = store
        self.rank = rank
        self.process_count = process_count
        self.is_local = is_local
        self.next_rank = (rank + 1) % process_count
        self.previous_rank = (rank - 1) % process_count
        self.closed_event = threading.Event()
        self.pending_message: Message | None = None
        self.lost_rank: int | None = None
        self.nccl: Any = None
        gloo_store = dist.PrefixStore("gloo", store)
        self.gloo = create_gloo_group(gloo_store, rank, process_count, is_local)
        self.heartbeat_thread = threading.Thread(target=self._exchange_heartbeats, daemon=True)
        self.heartbeat_thread.start()

    def enable_device(self, device: torch.device) -> None:
        """Prepare to transfer tensors on `device`. Every process must call this."""
        if device.type != "cuda":
            return
        if self.is_local:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.cuda.set_device(device)
        store = dist.PrefixStore("nccl", self.store)
        options = dist.ProcessGroupNCCL.Options()
        self.nccl = dist.ProcessGroupNCCL(store, self.rank, self.process_count, options)

    def send_message(self, peer: int, header: Any, tensors: Sequence[Tensor] = ()) -> None:
        """Start to send a message, after waiting only for the previous one.

        Args:
            peer: The receiver's rank.
            header: Any JSON value.
            tensors: They must not change until the transfer finishes. They keep their strides,
                which decide the kernels, and so the rounding, of the operations that read them.
        """
        layouts = [
            (t.shape, t.stride(), str(t.dtype).removeprefix("torch."), t.device.type)
            for t in tensors
        ]
        metadata_bytes = bytearray(json.dumps([header, layouts]).encode())
        metadata = torch.frombuffer(metadata_bytes, dtype=torch.uint8)
        payload = [torch.tensor(len(metadata)), metadata, *(t.detach() for t in tensors)]
        if self.pending_message:
            self.wait_for_tensors(self.pending_message)
        transfers = self._start_transfers("send", peer, payload)
        self.pending_message = Message(header, payload, peer, transfers)

    def receive_message(self, peer: int) -> Message:
        """Wait for a header from the rank `peer`. The tensors then arrive in the background."""
        byte_count = self._receive_into(peer, torch.tensor(0))
        metadata = self._receive_into(peer, torch.empty(int(byte_count), dtype=torch.uint8))
        header, layouts = json.loads(metadata.numpy().tobytes())
        tensors = [
            torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
            for shape, strides, dtype, device in layouts
        ]
        return Message(header, tensors, peer, self._start_transfers("recv", peer, tensors))

    def wait_for_tensors(self, message: Message) -> list[Tensor]:
        """Wait until the transfers of `message` have finished, and return its tensors."""
        with self._translate_errors(message.peer):
            for work, is_cpu in message.transfers:
                if is_cpu:
                    work.wait(TRANSFER_TIMEOUT)
                else:
                    work.wait()  # With a timeout, NCCL would block the host.
        return message.tensors

    def close(self) -> None:
        """Disconnect. The peers' pending and later transfers raise a `LinkError`."""
        self._abort_connections()
        self.heartbeat_thread.join()
        self.pending_message = None

    def _receive_into(self, peer: int, tensor: Tensor) -> Tensor:
        transfers = self._start_transfers("recv", peer, [tensor])
        return self.wait_for_tensors(Message(None, [tensor], peer, transfers))[0]

    def _start_transfers(
        self, operation: str, peer: int, tensors: Sequence[Tensor]
    ) -> list[Transfer]:
        transfers = []
        with self._translate_errors(peer):
            for tensor in filter(torch.numel, tensors):
                start_transfer = getattr(self.gloo if tensor.is_cpu else self.nccl, operation)
                for chunk in _view_as_bytes(tensor).split(CHUNK_BYTES):
                    work = start_transfer([chunk], peer, DATA_TAG)
                    transfers.append(Transfer(work, tensor.is_cpu))
        return transfers

    @contextlib.contextmanager
    def _translate_errors(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            lost_rank = peer if self.lost_rank is None else self.lost_rank
            raise LinkError(
                f"Process {self.rank} has lost process {lost_rank}: that process has exited or "
                "stopped responding, or the connection has failed."
            ) from None

    def _exchange_heartbeats(self) -> None:
        """Send heartbeats to the next rank, and receive those of the previous rank.

        Sends are queued in advance, so that gloo's thread completes them while the GIL is held.
        """
        queued_sends = deque[Any]()
        next_time = time.monotonic()
        while not self.closed_event.wait(next_time - time.monotonic()):
            next_time += HEARTBEAT_SECONDS
            peer = self.next_rank
            try:
                for _ in range(1 if queued_sends else QUEUED_HEARTBEATS):
                    queued_sends.append(self.gloo.send([torch.zeros(1)], peer, HEARTBEAT_TAG))
                if len(queued_sends) > 2 * QUEUED_HEARTBEATS:
                    queued_sends.popleft().wait(HEARTBEAT_TIMEOUT)
                peer = self.previous_rank
                self.gloo.recv([torch.zeros(1)], peer, HEARTBEAT_TAG).wait(HEARTBEAT_TIMEOUT)
            except RuntimeError:
                self.lost_rank = peer
                self._abort_connections()

    def _abort_connections(self) -> None:
        """Fail every wait, here and at the peers. gloo disconnects when a wait times out."""
        self.closed_event.set()
        for peer in set(range(self.process_count)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self.gloo.recv([torch.zeros(1)], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))
        if self.nccl:
            self.nccl.abort()


def _view_as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat uint8 view of the memory from the first element of `tensor` to its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((size - 1) * stride for size, stride in axes)
    return tensor.as_strided([extent], [1]).view(torch.uint8)
