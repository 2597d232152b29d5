"""Positives and negatives that pass through a stack of dense layers together, in one batch."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fwdfwd.core.strict import NonNegative
from fwdfwd.kernels.products import multiply_matrices
from fwdfwd.methods.base import Diagnostics, ModelSpec, differentiate
from fwdfwd.methods.sequential import LayerInputs, LayerResult, SequentialMethod
from fwdfwd.methods.shared.contrast import ContrastiveMethod, ContrastSettings
from fwdfwd.methods.step_state import StepState
from fwdfwd.nn.goodness import mean_square
from fwdfwd.nn.layers import Dense
from fwdfwd.nn.networks import ReadoutNetwork

PEER_MOMENTUM = 0.9
INITIAL_PEER_MEAN = 0.5
NEGLIGIBLE_FRACTION = 1e-8  # Of a batch's largest gradient: too small to change a float32 sum.


class StackSettings(ContrastSettings):
    initialisation: Literal["fan-in", "fan-out"] = "fan-in"
    initial_scale: float = Field(1.0, gt=0)
    sparse_start: bool = False
    peer_normalisation: NonNegative = 0.0


class PeerNormalisation(nn.Module):
    """Tracks each unit's running mean activation, and gives the gradient that equalises them.

    The gradient applies to each positive's pre-activation, so it also reaches inactive units.
    """

    means: Tensor

    def __init__(self, layer: Dense, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.register_buffer("means", layer.bias.new_full([layer.width], INITIAL_PEER_MEAN))

    def forward(self, positives: Tensor) -> Tensor:
        means = self.means.lerp_(positives.mean(0, dtype=self.means.dtype), 1 - PEER_MOMENTUM)
        return (self.strength * (means - means.mean()) / len(positives)).to(positives.dtype)


class ContrastiveStack(ContrastiveMethod, SequentialMethod):
    """A layer's input has a batch's positives, then its negatives, and then any other rows."""

    settings: StackSettings

    def __init__(self, network: ReadoutNetwork, settings: StackSettings, spec: ModelSpec) -> None:
        super().__init__(network, settings, spec)
        strength = settings.peer_normalisation
        self.peers = nn.ModuleList(
            PeerNormalisation(layer, strength) for layer in network.layers if strength
        )

    def add_negatives(self, inputs: Tensor, row_count: int) -> Tensor:
        """Return a layer's positives and negatives, given the previous layer's output."""
        return inputs

    def select_readout_rows(self, outputs: Tensor, row_count: int) -> Tensor:
        """Return the `row_count` rows of a layer's `outputs` that the readout takes."""
        raise NotImplementedError

    def create_layer_inputs(self, inputs: Tensor, labels: Tensor) -> LayerInputs:
        layers = self.network.layers
        loss_count = len(layers) + bool(self.network.output_size)
        return LayerInputs(inputs, labels, layers[0].bias.new_zeros(loss_count))

    def train_layer(self, index: int, inputs: LayerInputs, state: StepState) -> LayerInputs:
        rows, labels, losses, readout_inputs = inputs
        assert isinstance(rows, Tensor)
        layer = self.network.layers[index]
        row_count = len(labels)
        trainable_layers = state.phase.trainable_layers
        if index in trainable_layers:
            is_closed_form = layer.has_closed_form
            compute = self.compute_closed_form if is_closed_form else self.compute_by_autograd
            rows = self.add_negatives(rows, row_count)
            losses[index], gradients, outputs = compute(index, rows, row_count, state)
            self.optimizers[index].apply_gradients(gradients, state.factors["learning_rate"])
        else:
            outputs = layer(rows)
        # After the last trainable layer, only the readout's rows are needed.
        readout_rows = outputs
        if index < trainable_layers.stop:
            readout_rows = self.select_readout_rows(outputs, row_count)
        next_rows = outputs if index + 1 < trainable_layers.stop else readout_rows
        # A view would keep the positives and the negatives in memory too.
        saved_rows = readout_rows[: None if index in self.network.readout_layers else 0].clone()
        return LayerInputs(next_rows, labels, losses, (*readout_inputs, saved_rows))

    def finish_layers(self, inputs: LayerInputs, state: StepState) -> None:
        _, inputs.losses[-1] = self.train_readout(inputs.readout_inputs, inputs.targets, state)

    @torch.enable_grad()
    def compute_by_autograd(
        self, index: int, inputs: Tensor, row_count: int, state: StepState
    ) -> LayerResult:
        """Compute the gradients of layer `index`, for any activation and goodness."""
        layer = self.network.layers[index]
        preactivations = layer.project(inputs)
        outputs = layer.activate(preactivations)
        goodness = layer.compute_goodness(outputs[: 2 * row_count])
        objective = loss = self.compute_layer_loss(index, goodness.chunk(2), state)
        if self.peers:
            peer_gradient = self.peers[index](outputs[:row_count].detach())
            objective = loss + ((preactivations[:row_count] + layer.bias) * peer_gradient).sum()
        gradients = differentiate(objective, self.optimizers[index].targets)
        return LayerResult(loss.detach(), gradients, outputs.detach())

    def compute_closed_form(
        self, index: int, inputs: Tensor, row_count: int, state: StepState
    ) -> LayerResult:
        """Compute the same for ReLU, where ∂g/∂z = 2h / width. Autograd sees only the goodness."""
        layer = self.network.layers[index]
        inputs = layer.normalise(inputs)
        preactivations = multiply_matrices(inputs, layer.get_weight(inputs))
        outputs = preactivations.add_(layer.bias.to(inputs.dtype)).relu_()
        contrasted = outputs[: 2 * row_count]
        goodness = mean_square(contrasted)
        with torch.enable_grad():
            loss = self.compute_layer_loss(index, goodness.requires_grad_().chunk(2), state)
        (goodness_gradient,) = differentiate(loss, [goodness])
        if goodness_gradient.is_cpu:  # Saturated rows would put slow denormals in the product.
            magnitudes = goodness_gradient.abs()
            cutoff = (NEGLIGIBLE_FRACTION * magnitudes.max()).clamp_min(1e-25)
            goodness_gradient = goodness_gradient.where(magnitudes > cutoff, 0)
        row_factors = (goodness_gradient * (2 / layer.width)).to(outputs.dtype)
        preactivation_gradient = contrasted * row_factors[:, None]
        if self.peers:
            preactivation_gradient[:row_count] += self.peers[index](outputs[:row_count])
        weight_gradient = multiply_matrices(inputs[: 2 * row_count].T, preactivation_gradient)
        bias_gradient = preactivation_gradient.sum(0, dtype=layer.bias.dtype)
        return LayerResult(loss.detach(), (weight_gradient, bias_gradient), outputs)

    def create_diagnostics(self, activations: Sequence[Tensor]) -> Diagnostics:
        """Add the goodness to each layer's `activations` for positives and then negatives."""
        pairs = zip(self.network.layers, activations, strict=True)
        goodness = [layer.goodness(outputs).view(2, -1) for layer, outputs in pairs]
        return Diagnostics(activations, torch.stack(goodness))


def initialise_layers(
    settings: StackSettings, layers: Iterator[Dense], first_sparse_index: int
) -> Iterator[Dense]:
    """Rescale the fan-in weights of each layer as `settings` specify.

    With `sparse_start`, layers from `first_sparse_index` on start with a quarter of their units
    active, at a similar goodness.
    """
    for index, layer in enumerate(layers):
        layer.weight.data *= settings.initial_scale
        if settings.initialisation == "fan-out":
            layer.weight.data *= (len(layer.weight) / layer.width) ** 0.5
        if settings.sparse_start and index >= first_sparse_index:
            layer.weight.data *= 1.5
            layer.bias.data -= 1
        yield layer
