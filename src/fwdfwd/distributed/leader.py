"""The first process's proxies for a pipeline, with the interfaces of `Method` and `Network`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fwdfwd.data.batches import Batch
from fwdfwd.distributed.stage import Stage
from fwdfwd.methods.base import Method
from fwdfwd.methods.step_state import Progress
from fwdfwd.nn.networks import Inference, Network


class RemoteNetwork(Network):
    """Computes scores through the pipeline. Its `state_dict` is that of the stage's network."""

    def __init__(self, stage: Stage) -> None:
        local_network = stage.network
        self.modes = local_network.modes
        super().__init__([], local_network.output_size, local_network.voters)
        for name, module in local_network.named_children():
            setattr(self, name, module)
        self.inference = local_network.inference
        self.supports_early_exit = local_network.supports_early_exit
        self.stage = stage

    def compute_layer_scores(self, inputs: Tensor) -> Tensor:
        return self.stage.request_job("compute_layer_scores", [inputs])[0]

    def compute_readout_scores(self, inputs: Tensor) -> Tensor:
        return self.stage.request_job("compute_readout_scores", [inputs])[0]

    def estimate_row_size(self, mode: Inference) -> int:
        return self.stage.network.estimate_row_size(mode)


class PipelinedMethod(Method):
    """Trains the first stage's layers, and sends each batch on. The stages own the optimizers."""

    def __init__(self, stage: Stage) -> None:
        nn.Module.__init__(self)
        self.stage = stage
        self.settings = stage.method.settings

    def run_step(self, batch: Batch, progress: Progress) -> Tensor:
        """The losses arrive in `finalize_epoch`, so that no step waits for the later stages."""
        self.stage.run_job("train_step", progress, batch)
        return self.stage.total_losses.new_zeros(())

    def count_refit_epochs(self, labelled_batch_count: int) -> int:
        return self.stage.method.count_refit_epochs(labelled_batch_count)

    def finalize_epoch(self, total_losses: Tensor) -> tuple[Tensor, Tensor]:
        total_losses, max_weight = self.stage.request_job("finalize_epoch")
        return total_losses, max_weight

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        """Return the state of all stages, with a `RemoteTensor` for each entry of a follower."""
        state = self.stage.method.state_dict()
        ranks = self.stage.request_job("find_owners")[0].tolist()
        for (name, tensor), rank in zip(state.items(), ranks, strict=True):
            if rank:
                state[name] = RemoteTensor(self.stage, name, rank, tensor.shape, tensor.dtype)
        return state


@dataclass(frozen=True)
class RemoteTensor:
    """A tensor in the process `rank`, which a checkpoint transfers only when it needs it."""

    stage: Stage
    name: str
    rank: int
    shape: Sequence[int]
    dtype: torch.dtype

    def cpu(self) -> Tensor:
        """Return a copy of the remote tensor."""
        return self.stage.request_job("read_tensor", (), self.name, rank=self.rank)[0].cpu()

    def copy_(self, source: Tensor) -> None:
        """Overwrite the remote tensor with `source`, which has the same shape."""
        self.stage.request_job("write_tensor", [source], self.name, rank=self.rank)
