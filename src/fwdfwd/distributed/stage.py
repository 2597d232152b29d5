"""One process's layers, and the jobs that pass through them on their way around the ring."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fwdfwd.config.validation import resolve_settings
from fwdfwd.core.device import retain_freed_memory
from fwdfwd.data.batches import Batch
from fwdfwd.distributed.link import Link
from fwdfwd.errors import SettingsError
from fwdfwd.methods import LayerInputs, ModelSpec, SequentialMethod
from fwdfwd.methods.step_state import Progress
from fwdfwd.nn.networks import BackpropNetwork, Network, ReadoutNetwork
from fwdfwd.tasks import Bins, create_task
from fwdfwd.training.setup import build_method, build_network

LEADER_RANK = 0
ASYNC_JOB = "train_step"  # It has no reply, so its sender continues with the next batch.
TENSOR_JOBS = "read_tensor", "write_tensor"


class StagePlan(NamedTuple):
    """All that a stage is built from, as JSON. Stage n has the layers between two `boundaries`."""

    settings: dict[str, Any]
    input_size: int
    output_size: int
    row_shape: Sequence[int]
    boundaries: Sequence[int]
    device: str
    bins: Sequence[Any]


class Stage:
    """Each job is a method that takes tensors from the previous stage, and returns the next's.

    Args:
        link: This process's connections. Its rank selects the stage.
        plan: The description of all stages.
        device: The device of this stage's layers. All other layers are on the meta device.
    """

    def __init__(self, link: Link, plan: StagePlan, device: torch.device) -> None:
        settings = resolve_settings(plan.settings)
        shape = tuple(plan.row_shape)
        self.link = link
        self.span = range(*plan.boundaries[link.rank : link.rank + 2])
        self.is_last = link.next_rank == LEADER_RANK
        task = create_task(range(plan.output_size), [Bins(*fields) for fields in plan.bins])
        # Custom blocks are all allocated at once, and their shared tensors must stay identifiable.
        held_layers = self.span if settings.uses_widths else None
        spec = ModelSpec(plan.input_size, task, shape, settings.get_image_shape(shape), held_layers)
        self.network = build_network(settings, spec)
        _reject_unknown_readout(self.network)
        _reject_shared_tensors(self.network, plan.boundaries)
        for index, layer in enumerate(self.network.layers):
            _move_module(layer, device if index in self.span else "meta")
        for name, module in self.network.named_children():
            if name != "layers":  # A readout is in the last stage.
                module.to(device if self.is_last else "meta")
        method = build_method(settings, self.network, spec)
        assert isinstance(method, SequentialMethod)
        for index in range(len(self.network.layers)):
            if index not in self.span:  # With no trainable parameter, it has a counter on the CPU.
                method.optimizers[index].to("meta")
        if settings.method in settings.get_custom_components() and link.rank == LEADER_RANK:
            _reject_unplaced_state(method, self.span)
        self.method = method
        self.total_losses = torch.zeros((), device=device)
        self.state: dict[str, Tensor] = {}
        link.enable_device(device)
        retain_freed_memory()

    @torch.no_grad()
    def run_job(self, job: str, arguments: Sequence[Any], tensors: Sequence[Any]) -> None:
        """Do this stage's part of `job`. Then forward the job, or send its reply to the leader."""
        if self.method.uses_global_rng:
            self.method.train(job == ASYNC_JOB)
        results = getattr(self, job)(tensors, *arguments)
        if not (self.is_last or (job in TENSOR_JOBS and arguments[0] in self.state)):
            self.link.send_message(self.link.next_rank, [job, arguments], results)
        elif job != ASYNC_JOB:
            self.link.send_message(LEADER_RANK, None, results)

    def request_job(
        self, job: str, tensors: Sequence[Any] = (), *arguments: Any, rank: int | None = None
    ) -> list[Tensor]:
        """In the leader: start `job`, and wait for the reply of process `rank`, or of the last."""
        self.run_job(job, arguments, tensors)
        reply = self.link.receive_message(rank or self.link.previous_rank)
        return self.link.wait_for_tensors(reply)

    def gather_non_persistent_buffers(self) -> None:
        """In the leader: fetch the buffers that are still on the meta device after a load."""
        buffers = self.network.named_buffers(remove_duplicate=False)
        names = [name for name, buffer in buffers if buffer.is_meta]
        if names:
            for name, buffer in zip(
                names, self.request_job("read_buffers", (), names), strict=True
            ):
                _set_tensor(self.network, name, buffer)

    def train_step(self, tensors: Sequence[Any], *progress_fields: Any) -> list[Any]:
        """Train on a flattened `Batch` or `LayerInputs`, and return flattened `LayerInputs`."""
        source: Batch | LayerInputs
        if self.span.start:
            source = LayerInputs(tensors[0], tensors[1], tensors[2], tuple(tensors[3:]))
        else:
            source = Batch(*tensors)
        progress = Progress(*progress_fields)
        self.method.start_step(progress)
        outputs = self.method.train_layers(source, self.method.state, self.span)
        self.method.finish_step(progress)
        if not progress.is_refit:
            self.total_losses = self.total_losses.add(outputs.losses, alpha=len(outputs.targets))
        return [outputs.inputs, outputs.targets, outputs.losses, *outputs.readout_inputs]

    def finalize_epoch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The last stage has every layer's losses. A NaN weight in any stage propagates."""
        total_losses, max_weight = self.method.finalize_epoch(self.total_losses)
        self.total_losses = self.total_losses.new_zeros(())
        return [total_losses, max_weight.maximum(tensors[1]) if tensors else max_weight]

    def compute_layer_scores(self, tensors: Sequence[Any]) -> list[Tensor]:
        """Append this stage's scores. The last stage returns all, (layers, rows, classes)."""
        inputs, *earlier_scores = tensors
        new_scores, outputs = self.network.compute_span_scores(inputs, self.span)
        scores = [*earlier_scores, *new_scores]
        return [torch.stack(scores)] if self.is_last else [outputs, *scores]

    def compute_readout_scores(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Append this stage's activations. The last stage returns the logits, (rows, classes)."""
        network = self.network
        activations = list(tensors) if self.span.start else []
        inputs = activations[-1] if activations else network.embed(tensors[0])
        activations += network.activities(inputs, self.span)
        if not self.is_last:
            return activations
        if isinstance(network, BackpropNetwork):
            return [network.apply_readout(activations[-1])]
        assert isinstance(network, ReadoutNetwork)
        return [network.apply_readout(activations)]

    def read_tensor(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        """Return the entry `name` of the state, if this stage holds it."""
        return [self.state[name]] if name in self.state else []

    def write_tensor(self, tensors: Sequence[Tensor], name: str) -> Sequence[Tensor]:
        """Overwrite the entry `name` of the state, or pass its value to the next stage."""
        if name not in self.state:
            return tensors
        self.state[name].copy_(tensors[0])
        return []

    def read_buffers(self, tensors: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
        """Append the network's buffers in `names` that this stage holds."""
        buffers = map(self.network.get_buffer, names)
        return [*tensors, *(buffer for buffer in buffers if not buffer.is_meta)]

    def find_owners(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Record this stage's state, and return the first rank that holds each of its entries."""
        state = self.method.state_dict()
        self.state = {name: tensor for name, tensor in state.items() if not tensor.is_meta}
        is_local = torch.tensor([name in self.state for name in state])
        ranks = tensors[0] if tensors else torch.full(is_local.shape, -1)
        return [ranks.masked_fill(is_local & (ranks < 0), self.link.rank)]


def _reject_unknown_readout(network: Network) -> None:
    if "readout" in network.modes and not isinstance(network, ReadoutNetwork | BackpropNetwork):
        raise SettingsError(
            f"A pipeline cannot divide the readout of {type(network).__name__}. Subclass "
            "nn.ReadoutNetwork or nn.BackpropNetwork, or train in one process."
        )


def _reject_unplaced_state(method: SequentialMethod, span: range) -> None:
    """Raise a `SettingsError` for state of which each process would update a separate copy."""
    prefixes = tuple(f"{owner}.{i}." for owner in ("network.layers", "optimizers") for i in span)
    for name, tensor in method.state_dict().items():
        if not (tensor.is_meta or name.startswith(prefixes)):
            raise SettingsError(
                f"{name} of {type(method).__name__} belongs to no layer, so a pipeline cannot "
                "tell which process updates it. Make it part of a layer in build_network, or "
                "train in one process."
            )


def _reject_shared_tensors(network: Network, boundaries: Sequence[int]) -> None:
    """Raise a `SettingsError` if layers in different stages share a parameter or a buffer."""
    earlier_owners: dict[Tensor, int] = {}
    for start, stop in pairwise(boundaries):
        owners = {}
        for index in range(start, stop):
            layer = network.layers[index]
            for tensor in *layer.parameters(), *layer.buffers():
                if tensor in earlier_owners:
                    raise SettingsError(
                        f"Layers {earlier_owners[tensor] + 1} and {index + 1} share a parameter or "
                        "a buffer, but are in different processes. Train with processes=1."
                    )
                owners[tensor] = index
        earlier_owners |= owners


def _move_module(module: nn.Module, device: torch.device | str) -> None:
    """Move `module`, and restore its tied parameters, which a move to "meta" separates."""
    first_names: dict[Tensor, str] = {}
    sources = {
        name: first_names.setdefault(parameter, name)
        for name, parameter in module.named_parameters(remove_duplicate=False)
    }
    module.to(device)
    for name, source in sources.items():
        if name != source:
            _set_tensor(module, name, module.get_parameter(source))


def _set_tensor(module: nn.Module, dotted_name: str, tensor: Tensor) -> None:
    parent_name, _, attribute = dotted_name.rpartition(".")
    setattr(module.get_submodule(parent_name), attribute, tensor)
