"""The training strategy that divides a network's layers among processes."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from fwdfwd.config.validation import get_active_values
from fwdfwd.distributed.follower import serve_jobs
from fwdfwd.distributed.gloo import CONNECT_TIMEOUT
from fwdfwd.distributed.leader import PipelinedMethod, RemoteNetwork
from fwdfwd.distributed.link import Link
from fwdfwd.distributed.partition import estimate_layer_costs, partition_layers
from fwdfwd.distributed.stage import Stage, StagePlan
from fwdfwd.distributed.subprocesses import FollowerPool, open_follower_pool
from fwdfwd.errors import LinkError, SettingsError
from fwdfwd.methods import Method, SequentialMethod, Settings, get_method
from fwdfwd.model.model import Model
from fwdfwd.training.setup import get_model_spec
from fwdfwd.training.strategy import TrainingStrategy

log = logging.getLogger(__name__)


class Pipeline(TrainingStrategy):
    """The strategy of the leader, which is rank 0.

    Args:
        process_count: The number of processes, including this one.
        link: The connection to followers that torchrun has started.
        pool: In place of `link`, subprocesses, which are connected in `create_method`.
    """

    held_layers = range(0)
    stage: Stage

    def __init__(
        self, process_count: int, link: Link | None = None, pool: FollowerPool | None = None
    ) -> None:
        self.process_count = process_count
        self.link = link
        self.pool = pool

    def check_supported(self, settings: Settings, device: torch.device) -> None:
        obstacle = settings.get_pipeline_obstacle()
        if not (obstacle or issubclass(get_method(settings.method), SequentialMethod)):
            obstacle = f"{settings.method} is not a SequentialMethod"
        if obstacle:
            raise SettingsError(
                f"This cannot be pipelined, since activations only flow forward: {obstacle}. Train "
                "it in one process."
            )
        if settings.uses_widths:
            self._check_depth(settings.depth)
        gpu_count = torch.cuda.device_count() if str(device) == "cuda" else 0
        if device.type != "cpu" and gpu_count < (self.process_count if self.pool else 1):
            raise SettingsError(
                f"Each of the {self.process_count} processes needs its own CUDA GPU. "
                "Use --device cpu, or --device cuda with CUDA_VISIBLE_DEVICES to choose them."
            )
        if getattr(settings, "order", "") == "layerwise":
            log.info("With order=layerwise one layer learns at a time, so processes save no time.")

    def create_method(self, settings: Settings, model: Model, device: torch.device) -> Method:
        """Start the stages, and replace the model's network with one that scores through them."""
        self._check_depth(len(model.network.layers))
        if self.pool:
            self.link = self.pool.connect_followers(settings.get_custom_components())
        assert self.link
        layer_spans = partition_layers(estimate_layer_costs(model.network), self.process_count)
        spec = get_model_spec(settings, model)
        plan = StagePlan(
            get_active_values(settings),
            spec.input_size,
            spec.output_size,
            spec.row_shape,
            [0, *(span.stop for span in layer_spans)],
            device.type,
            [astuple(bins) for bins in spec.task.bins],
        )
        self.link.send_message(self.link.next_rank, ["start", plan])
        stage = Stage(self.link, plan, torch.device("cuda:0" if device.type == "cuda" else "cpu"))
        stage.method.warn_about_settings()
        self.link.receive_message(self.link.previous_rank)
        stage.network.eval()
        self.stage = stage
        model.network = RemoteNetwork(stage)
        model.features.to(device)
        names = ", ".join(map(_format_span, layer_spans))
        log.info(
            "Layers by process: %s. Threads in this process: %d.", names, torch.get_num_threads()
        )
        return PipelinedMethod(stage)

    def gather_model(self, model: Model, read_state: Callable[[], Mapping[str, Tensor]]) -> None:
        """The weights are mapped from the checkpoint, so they take no memory until used."""
        model.network = self.stage.network.eval()
        state = read_state()
        model.load_state_dict({name: state[name] for name in model.state_dict()}, assign=True)
        self.stage.gather_non_persistent_buffers()
        model.cpu()

    def stop_followers(self) -> None:
        """Send "stop" around the ring, and wait until every follower has received it."""
        if self.link:
            with contextlib.suppress(LinkError):  # The run is already complete.
                self.link.send_message(self.link.next_rank, ["stop"])
                self.link.receive_message(self.link.previous_rank)

    def _check_depth(self, depth: int) -> None:
        if depth < self.process_count:
            raise SettingsError(
                f"Each of the {self.process_count} processes needs a layer, but the network has "
                f"{depth}."
            )


@contextlib.contextmanager
def open_pipeline(processes: int | Literal["torchrun"]) -> Iterator[Pipeline]:
    """Start `processes`, or join those of torchrun, where only the first enters the block."""
    with contextlib.ExitStack() as stack:
        if isinstance(processes, int):
            pipeline = Pipeline(processes, pool=stack.enter_context(open_follower_pool(processes)))
        else:
            link = stack.enter_context(contextlib.closing(_join_torchrun()))
            if link.rank:
                serve_jobs(link, int(os.environ.get("LOCAL_RANK", 0)))
                raise SystemExit(0)
            pipeline = Pipeline(link.process_count, link)
        yield pipeline
        pipeline.stop_followers()


def _join_torchrun() -> Link:
    try:
        store, rank, process_count = next(dist.rendezvous("env://", timeout=CONNECT_TIMEOUT))
    except (ValueError, RuntimeError) as error:
        raise LinkError(f"Cannot join the processes of torchrun: {error}") from None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives a restart.
    return Link(dist.PrefixStore(f"fwdfwd {attempt}", store), rank, process_count, is_local=False)


def _format_span(span: range) -> str:
    return f"{span.start + 1}-{span.stop}" if len(span) > 1 else str(span.stop)
