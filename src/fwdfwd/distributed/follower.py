"""The main loop of every process but the first. It needs neither the data nor the run directory."""

import contextlib
import os
import pickle
import sys
import warnings

import torch.distributed as dist

from fwdfwd.core.device import select_device
from fwdfwd.distributed.link import Link
from fwdfwd.distributed.stage import ASYNC_JOB, Stage, StagePlan
from fwdfwd.errors import FwdFwdError, LinkError
from fwdfwd.nn.components import register_all

READY = b"ready\n"
MAX_ERROR_LENGTH = 2000


def serve_jobs(link: Link, gpu_index: int) -> None:
    """Run each job that arrives on `link`, until "stop". A CUDA run uses the GPU `gpu_index`."""
    message = link.receive_message(link.previous_rank)
    while (job := message.header[0]) != "stop":
        # The next batch is transferred during this step. Other jobs come one at a time.
        next_message = link.receive_message(link.previous_rank) if job == ASYNC_JOB else None
        if job == "start":
            link.send_message(link.next_rank, message.header)
            plan = StagePlan(*message.header[1])
            device = select_device(f"cuda:{gpu_index}" if plan.device == "cuda" else plan.device)
            with warnings.catch_warnings(action="ignore"):  # The leader emits the same ones.
                stage = Stage(link, plan, device)
        else:
            stage.run_job(job, message.header[1], link.wait_for_tensors(message))
        message = next_message or link.receive_message(link.previous_rank)
    link.send_message(link.next_rank, message.header)
    with contextlib.suppress(LinkError):  # The leader disconnects once all have received "stop".
        link.receive_message(link.previous_rank)


def main(rank: int, process_count: int, store_path: str) -> None:
    """Run a subprocess of a `FollowerPool`, which reads `READY` and any error from its stdout."""
    with os.fdopen(os.dup(1), "wb", buffering=0) as parent_pipe:
        os.dup2(2, 1)
        try:
            parent_pipe.write(READY)
            register_all(pickle.load(sys.stdin.buffer))  # Only the parent can write to this pipe.
            link = Link(dist.FileStore(store_path), rank, process_count, is_local=True)
            with contextlib.closing(link):
                try:
                    serve_jobs(link, rank)
                except LinkError:
                    raise
                except Exception as error:  # The parent reads this once the link has closed.
                    message = str(error) if isinstance(error, FwdFwdError) else repr(error)
                    parent_pipe.write(message[:MAX_ERROR_LENGTH].encode())
        except (LinkError, EOFError, BrokenPipeError):
            pass  # Another process has exited. If the parent is alive, it reports the cause.
