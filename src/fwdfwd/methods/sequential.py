"""The base class of methods whose step visits each layer once, in order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fwdfwd.core import rng
from fwdfwd.data.batches import Batch
from fwdfwd.kernels.sparse_rows import Rows
from fwdfwd.methods.base import Method
from fwdfwd.methods.step_state import Phase, StepState
from fwdfwd.optim.optimizers import Gradient


class LayerInputs(NamedTuple):
    """All that a step passes from one layer to the next.

    Attributes:
        inputs: The previous layer's output, from before its update.
        targets: The targets, with one entry for each row of the batch.
        losses: One for each layer and any readout. Each layer fills its own.
        readout_inputs: The earlier layers' outputs that a readout needs.
    """

    inputs: Rows
    targets: Tensor
    losses: Tensor
    readout_inputs: tuple[Tensor, ...] = ()


class LayerResult(NamedTuple):
    """A layer's loss, a gradient for each of its trainable parameters, and its detached output."""

    loss: Tensor
    gradients: Sequence[Gradient]
    outputs: Tensor


class SequentialMethod(Method):
    """A subclass implements `train_layer`, and may override `prepare_inputs`.

    No layer waits for a later one, so a pipeline can train each span of layers in its own process.
    """

    def prepare_inputs(self, batch: Batch, state: StepState) -> LayerInputs:
        """Return the first layer's inputs."""
        losses = batch.labels.new_zeros(len(self.network.layers), dtype=torch.float32)
        return LayerInputs(batch.inputs, batch.labels, losses)

    def train_layer(self, index: int, inputs: LayerInputs, state: StepState) -> LayerInputs:
        """Update layer `index` if the phase trains it, record its loss, and return its output."""
        raise NotImplementedError(f"{type(self).__name__} must define train_layer.")

    def finish_layers(self, inputs: LayerInputs, state: StepState) -> None:
        """Do the work that follows the last layer, such as training a readout."""

    def train_step(self, batch: Batch, state: StepState) -> Tensor:
        return self.train_layers(batch, state, range(len(self.network.layers))).losses

    def train_layers(
        self, source: Batch | LayerInputs, state: StepState, span: range
    ) -> LayerInputs:
        """Train the layers in `span`, from a batch if it starts at 0."""
        for index in span:
            if self.uses_global_rng:  # So that a layer's draws do not depend on the span.
                rng.seed_global_rng(state.seed, f"own parts {index}", state.step)
            inputs = self.prepare_inputs(source, state) if isinstance(source, Batch) else source
            source = inputs = self.train_layer(index, inputs, state)
        if span.stop == len(self.network.layers):
            self.finish_layers(inputs, state)
        return inputs

    def plan_phases(self, step_count: int) -> list[Phase]:
        """With the setting `order` at "layerwise", each layer has a phase of its own."""
        if getattr(self.settings, "order", "together") == "together":
            return super().plan_phases(step_count)
        depth = len(self.network.layers)
        bounds = [-(-index * step_count // depth) for index in range(depth + 1)]
        return [
            Phase(range(index, index + 1), range(bounds[index], bounds[index + 1]))
            for index in range(depth)
        ]
