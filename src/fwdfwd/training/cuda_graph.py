"""Replays a method's step as a CUDA graph, which removes the cost of launching its kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from fwdfwd.data.batches import Batch
from fwdfwd.methods.base import Method
from fwdfwd.methods.step_state import Progress


class CapturedStep(NamedTuple):
    """A graph, the batch that it reads, and the losses that it writes."""

    graph: torch.cuda.CUDAGraph
    batch: Batch
    losses: Tensor


class GraphRunner:
    """Takes the steps of `method`, as `method.run_step` does, but with float32 schedule factors.

    The first full batch of a phase runs eagerly, which creates the generators and the libraries'
    workspaces. The second is captured. A partial batch runs eagerly, since padding would change
    its statistics.
    """

    def __init__(self, method: Method) -> None:
        method.state.on_device = True
        self.method = method
        self.stream = torch.cuda.Stream(method.state.device)
        self.warmed_up_layers: range | None = None
        self.captured: CapturedStep | None = None

    @torch.no_grad()
    def run_step(self, batch: Batch, progress: Progress) -> Tensor:
        """Take one step. The next step overwrites the returned losses."""
        method = self.method
        if len(batch.labels) != method.settings.batch_size:
            return method.run_step(batch, progress)
        method.start_step(progress)
        with torch.cuda.device(method.state.device):
            if method.state.phase.trainable_layers != self.warmed_up_layers:
                losses = self._warm_up(batch)
            else:
                losses = self._replay(batch)
        method.finish_step(progress)
        return losses

    def _warm_up(self, batch: Batch) -> Tensor:
        self.captured = None
        self.warmed_up_layers = self.method.state.phase.trainable_layers
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = self.method.train_step(batch, self.method.state)
        torch.cuda.current_stream().wait_stream(self.stream)
        return losses

    def _replay(self, batch: Batch) -> Tensor:
        self.captured = self.captured or self._capture(batch)
        for static, tensor in zip(self.captured.batch, batch, strict=True):
            static.copy_(tensor)  # type: ignore[union-attr,arg-type]
        self.captured.graph.replay()
        return self.captured.losses

    def _capture(self, batch: Batch) -> CapturedStep:
        assert isinstance(batch.inputs, Tensor)
        static_batch = Batch(batch.inputs.clone(), batch.labels.clone())
        graph = torch.cuda.CUDAGraph()
        for generator in self.method.state.generators.values():
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            losses = self.method.train_step(static_batch, self.method.state)
        return CapturedStep(graph, static_batch, losses)
