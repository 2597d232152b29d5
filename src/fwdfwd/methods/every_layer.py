"""The every-layer method: each layer contrasts all labels at once, through a bias for each."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from fwdfwd.core.strict import NonNegative, UnitInterval
from fwdfwd.data.batches import Batch
from fwdfwd.kernels.products import compute_weight_gradient, multiply_matrices
from fwdfwd.kernels.sparse_rows import Rows
from fwdfwd.methods.base import Diagnostics, ModelSpec, differentiate, differentiate_layer
from fwdfwd.methods.sequential import LayerInputs, LayerResult, SequentialMethod
from fwdfwd.methods.settings import GoodnessSettings, LayerSelection
from fwdfwd.methods.shared.conv_layers import ConvSettings, build_conv_layers
from fwdfwd.methods.shared.dense_layers import build_dense_layers
from fwdfwd.methods.shared.dropout import apply_dropout
from fwdfwd.methods.step_state import StepState
from fwdfwd.nn.conv import CompetingConv, Conv, LabelConv, LinearConv
from fwdfwd.nn.goodness import unit_rms
from fwdfwd.nn.layers import Dense, LabelDense
from fwdfwd.nn.networks import EveryLayerNetwork

CONV_CLASSES: dict[str, type[Conv]] = {
    "label": LabelConv,
    "linear": LinearConv,
    "channels": CompetingConv,
}


class EveryLayerSettings(GoodnessSettings, ConvSettings):
    supports_regression = True

    method: Literal["every-layer"] = "every-layer"
    voters: LayerSelection = "all"
    label_learning_rate: NonNegative = 3e-2
    adversarial: NonNegative = 0.0
    adversarial_doubt: float = Field(0.05, gt=0, le=1)
    dropout: UnitInterval = 0.0
    scores: Literal["label", "linear", "channels"] = "label"

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if self.is_conv:
            inactive["adversarial"] = "the layers are convolutions"
        else:
            inactive["scores"] = "the layers are dense"
        if self.is_sparse:
            inactive["adversarial"] = self.input_description
        if self.is_sparse and self.depth == 1:
            keys = "learning_rate", "weight_decay", "normalisation", "dropout"
            reason = "the only layer is an embedding, which takes embedding_learning_rate"
            inactive |= dict.fromkeys(keys, reason)
        if "adversarial" in inactive or not self.adversarial:
            inactive["adversarial_doubt"] = inactive.get("adversarial", "adversarial is 0")
        return inactive


class EveryLayer(SequentialMethod):
    """A layer's loss is the task's loss of sharpness × each label's goodness."""

    settings_class = EveryLayerSettings
    settings: EveryLayerSettings

    @classmethod
    def build_network(cls, settings: EveryLayerSettings, spec: ModelSpec) -> EveryLayerNetwork:
        layers: Iterator[Dense]
        classes = spec.output_size
        if settings.is_conv and spec.image_shape:
            layer_class = CONV_CLASSES[settings.scores]
            layers = build_conv_layers(settings, spec.image_shape, layer_class, classes=classes)
        else:
            layers = build_dense_layers(settings, spec.input_size, LabelDense, classes=classes)
        return EveryLayerNetwork(spec.place_layers(layers), classes, settings.voters)

    def get_layer_rates(self, index: int, rate: float) -> tuple[float, float]:
        settings = self.settings
        if self.network.layers[index].is_embedding:
            # A step moves the logits by sharpness² / width, so this suits any value of either.
            sharpness = settings.get_sharpness(0)
            rate = settings.embedding_learning_rate * settings.widths[0] / sharpness**2
        return rate, settings.label_learning_rate

    def prepare_inputs(self, batch: Batch, state: StepState) -> LayerInputs:
        """The targets become smoothed probabilities, (rows, classes)."""
        inputs, labels = batch
        class_count = self.network.output_size
        smoothing = self.settings.smoothing
        one_hot = self.task.to_probabilities(labels).to(self._get_layer(0).bias.dtype)
        if self.settings.adversarial and isinstance(inputs, Tensor):
            inputs = self.perturb_inputs(inputs, one_hot)
        targets = one_hot.mul_(1 - smoothing).add_(smoothing / class_count)
        return LayerInputs(inputs, targets, targets.new_zeros(len(self.network.layers)))

    def train_layer(self, index: int, inputs: LayerInputs, state: StepState) -> LayerInputs:
        layer = self._get_layer(index)
        rows, targets, losses, _ = inputs
        trainable_layers = state.phase.trainable_layers
        if index >= trainable_layers.stop:
            return inputs
        if index < trainable_layers.start:
            return LayerInputs(layer(rows), targets, losses)
        rows = apply_dropout(rows, self.settings.dropout, index, state)
        compute = self.compute_closed_form if layer.has_kernel else self.compute_by_autograd
        losses[index], gradients, outputs = compute(index, rows, targets)
        self.optimizers[index].apply_gradients(gradients, state.factors["learning_rate"])
        return LayerInputs(outputs, targets, losses)

    @torch.enable_grad()
    def compute_by_autograd(self, index: int, inputs: Rows, targets: Tensor) -> LayerResult:
        """Compute the gradients of layer `index`, for any activation, goodness and device."""
        layer = self._get_layer(index)
        preactivations = layer.project(inputs)
        loss = self._compute_row_losses(index, preactivations, targets).mean()
        parameters = self.optimizers[index].targets
        gradients = differentiate_layer(loss, parameters, inputs, preactivations)
        return LayerResult(loss.detach(), gradients, layer.activate(preactivations).detach())

    def compute_closed_form(self, index: int, inputs: Rows, targets: Tensor) -> LayerResult:
        """Compute the same for ReLU on a CPU, with two products and one compiled loop."""
        from fwdfwd.kernels.label_goodness import compute_label_gradients

        layer = self._get_layer(index)
        sharpness = self.settings.get_sharpness(index)
        if isinstance(layer, LabelConv) and isinstance(inputs, Tensor):
            from fwdfwd.methods.shared.conv_gradients import compute_conv_gradients

            return compute_conv_gradients(layer, inputs, targets, sharpness)
        inputs = layer.normalise(inputs)
        preactivations = multiply_matrices(inputs, layer.get_weight(inputs))
        outputs = torch.empty_like(preactivations)
        losses, preactivation_gradient, bias_gradient = compute_label_gradients(
            preactivations, layer.bias, targets, sharpness, len(outputs), outputs
        )
        weight_gradient = compute_weight_gradient(inputs, preactivation_gradient)
        return LayerResult(losses.mean(), (weight_gradient, bias_gradient), outputs)

    def perturb_inputs(self, inputs: Tensor, one_hot: Tensor) -> Tensor:
        """Move each row up the gradient of the first layer's loss, by an RMS up to `adversarial`.

        This helps where classes are separated, and harms where they overlap. So a row's step is
        scaled by the squared probability of its label, and all steps shrink to zero as the fraction
        of rows with a probability under one half grows to `adversarial_doubt`.

        Args:
            inputs: Shape (rows, features).
            one_hot: The labels, (rows, classes).
        """
        layer = self._get_layer(0)
        strength = self.settings.adversarial
        max_doubt = self.settings.adversarial_doubt
        preactivations = layer.project(inputs)
        transposed_weight = layer.get_weight(preactivations).T
        if layer.has_kernel:
            from fwdfwd.kernels.label_goodness import apply_perturbation, compute_row_gradients

            sharpness = self.settings.get_sharpness(0)
            losses, gradient = compute_row_gradients(preactivations, layer.bias, one_hot, sharpness)
            direction = multiply_matrices(gradient, transposed_weight)
            return apply_perturbation(inputs, direction, losses, strength, max_doubt)
        with torch.enable_grad():
            losses = self._compute_row_losses(0, preactivations.requires_grad_(), one_hot)
            (gradient,) = differentiate(losses.mean(), [preactivations])
        probabilities = (-losses).exp()
        batch_factor = (1 - (probabilities < 0.5).float().mean() / max_doubt).clamp_min(0)
        step_sizes = (strength * batch_factor * probabilities.square())[:, None].to(inputs.dtype)
        return inputs.addcmul(unit_rms(multiply_matrices(gradient, transposed_weight)), step_sizes)

    def compute_diagnostics(self, inputs: Any, labels: Tensor) -> Diagnostics:
        goodness = super().compute_diagnostics(inputs, labels).goodness
        activations = []
        for layer in self.network.layers:
            preactivations = layer.project(inputs)
            inputs = layer.activate(preactivations)
            if isinstance(layer, LabelDense):  # A unit that is active for any label is not dead.
                activations.append(layer.activation(preactivations + layer.bias.amax(0)))
            else:
                activations.append(inputs)
        return Diagnostics(activations, goodness)

    def _get_layer(self, index: int) -> Dense:
        return self.network.layers[index]  # type: ignore[return-value]

    def _compute_row_losses(self, index: int, preactivations: Tensor, targets: Tensor) -> Tensor:
        goodness = self._get_layer(index).compute_scores(preactivations)
        logits = self.settings.get_sharpness(index) * goodness
        return self.task.compute_loss(logits, targets, reduction="none")
