"""The ensemble method, for tables: each member of each layer learns from its own linear head."""

import copy
import math
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fwdfwd.core.strict import NonNegative, PositiveInt, UnitInterval
from fwdfwd.data.batches import Batch
from fwdfwd.data.dataset import Split
from fwdfwd.data.preprocessing.ramps import get_ramp_columns
from fwdfwd.errors import SettingsError
from fwdfwd.methods.base import ModelSpec, differentiate
from fwdfwd.methods.sequential import LayerInputs, LayerResult, SequentialMethod
from fwdfwd.methods.settings import LayerSelection, Settings
from fwdfwd.methods.shared.dense_layers import check_weight_count, get_layer_options
from fwdfwd.methods.step_state import Progress, StepState
from fwdfwd.nn.ensemble import EnsembleLayer
from fwdfwd.nn.networks import EveryLayerNetwork, Network, select_layers
from fwdfwd.optim.optimizers import LayerOptimizer, get_trainable_parameters

BASE_ROWS = 3000
BASE_STEPS = 300
MANY_ROWS = 8000
MIN_MEMBER_WIDTH = 32


class EnsembleSettings(Settings):
    supports_regression = True

    method: Literal["ensemble"] = "ensemble"
    layer: Literal["dense"] = "dense"
    precision: Literal["auto", "float32"] = "auto"
    voters: LayerSelection = "all"
    member_width: PositiveInt | Literal["auto"] = "auto"
    averaging: UnitInterval = 0.95
    squared_error: NonNegative = 3.0

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if not self.target_bins:
            inactive["squared_error"] = "the task is not regression"
        if self.depth == 1:
            inactive["normalisation"] = "there is only one layer"
        return inactive

    def check_data(self, train: Split) -> None:
        select_layers(self.voters, self.depth)
        if self.is_sparse:
            raise SettingsError("The ensemble method needs dense inputs. Use the recipe fast.")

    def resolve_for_data(self, train: Split) -> dict[str, Any]:
        """Steps and members grow with the rows. Stopping on validation rows adapts to noise."""
        row_count = len(train)
        values = {"learning_rate": 0.02, "weight_decay": 0.1, "batch_size": self.batch_size}
        if "batch_size" in self.auto:
            values["batch_size"] = 256 if row_count < MANY_ROWS else 512
        step_count = BASE_STEPS * math.sqrt(row_count / BASE_ROWS)
        values["epochs"] = max(2, round(step_count / math.ceil(row_count / values["batch_size"])))
        resolved: dict[str, Any] = {key: values[key] for key in self.auto}
        if self.member_width == "auto":
            thresholds = (
                row_count >= BASE_ROWS,
                row_count >= MANY_ROWS,
                len(train.get_classes()) > 4,
            )
            resolved["member_width"] = MIN_MEMBER_WIDTH << sum(thresholds)
        return resolved | {"auto": frozenset(), "precision": "float32"}


class Ensemble(SequentialMethod):
    """The optimizers train copies of the layers. The network has their moving average."""

    settings_class = EnsembleSettings
    settings: EnsembleSettings
    error_weights: Tensor | None

    @classmethod
    def build_network(cls, settings: EnsembleSettings, spec: ModelSpec) -> EveryLayerNetwork:
        check_weight_count([spec.input_size, *settings.widths])
        ramp_columns = get_ramp_columns(settings.bin_counts)
        layers = (
            EnsembleLayer(
                hidden_size,
                spec.input_size - len(ramp_columns),
                ramp_columns[:0] if index else ramp_columns,
                width,
                _count_members(width, settings.member_width),
                spec.output_size,
                **get_layer_options(settings, index) | {"normalise": settings.normalisation},
            )
            for index, (hidden_size, width) in enumerate(pairwise([0, *settings.widths]))
        )
        return EveryLayerNetwork(spec.place_layers(layers), spec.output_size, settings.voters)

    def __init__(self, network: Network, settings: EnsembleSettings, spec: ModelSpec) -> None:
        super().__init__(network, settings, spec)
        weights = self.task.get_error_weights()
        weights = None if weights is None else weights[:, :, None].to(self.state.device)
        self.register_buffer("error_weights", weights, persistent=False)

    def create_optimizer(self, module: nn.Module, *rates: Any, **options: Any) -> LayerOptimizer:
        trained_layer = copy.deepcopy(module)
        optimizer = super().create_optimizer(trained_layer, *rates, **options)
        optimizer.add_module("trained_layer", trained_layer)
        return optimizer

    def compute_factors(self, progress: Progress, phase_progress: Progress) -> dict[str, float]:
        averaging_rate = max(1 - self.settings.averaging, 1 / (progress.step + 1))
        return super().compute_factors(progress, phase_progress) | {"averaging": averaging_rate}

    def prepare_inputs(self, batch: Batch, state: StepState) -> LayerInputs:
        """The targets become smoothed probabilities, with a sum of 1 in each group of outputs."""
        smoothing = self.settings.smoothing
        targets = self.task.to_probabilities(batch.labels)
        targets.mul_(1 - smoothing).add_(smoothing / targets.shape[1]).mul_(self.task.group_count)
        return LayerInputs(batch.inputs, targets, targets.new_zeros(len(self.network.layers)))

    def train_layer(self, index: int, inputs: LayerInputs, state: StepState) -> LayerInputs:
        rows, targets, losses, _ = inputs
        assert isinstance(rows, Tensor)
        optimizer = self.optimizers[index]
        layer = optimizer.layer[0]
        assert isinstance(layer, EnsembleLayer)
        losses[index], gradients, activations = self.compute_gradients(layer, rows, targets)
        optimizer.apply_gradients(gradients, state.factors["learning_rate"])
        for average, value in zip(
            self.network.layers[index].parameters(), layer.parameters(), strict=True
        ):
            average.lerp_(value, state.factors["averaging"])
        if index + 1 < len(self.network.layers):
            rows = layer.join_outputs(layer.normalise(activations), rows)
        return LayerInputs(rows, targets, losses)

    def compute_gradients(
        self, layer: EnsembleLayer, inputs: Tensor, targets: Tensor
    ) -> LayerResult:
        """Differentiate the members' mean loss, with autograd only for other activations than ReLU.

        The rows are on the last axis throughout, where a softmax over a few classes vectorises.

        Args:
            layer: The layer that is trained.
            inputs: Shape (rows, inputs).
            targets: The result of `prepare_inputs`, (rows, outputs).

        Returns:
            The loss, a gradient for each parameter, and the activations (rows, width).
        """
        source_scales = layer.source_scale.index_select(0, layer.sources)
        scales = (layer.input_scale * source_scales)[:, None]
        preactivations = torch.addmm(layer.bias[:, None], (layer.weight * scales).T, inputs.T)
        is_relu = layer.activation is torch.relu
        with torch.set_grad_enabled(not is_relu):
            activations = layer.activation(preactivations.requires_grad_(not is_relu).T).T
        members = activations.detach().unflatten(0, (layer.member_count, -1))
        logits = torch.baddbmm(layer.head_bias, layer.head, members)
        loss, logit_gradient = self._differentiate_loss(logits, targets)

        activation_gradient = (layer.head.mT @ logit_gradient).flatten(0, 1)
        parameter_gradients: list[Tensor] = []  # Of an activation that is a module.
        if is_relu:
            gradient = activation_gradient.mul_(activations.sign())
        else:
            sources = [preactivations, *_list_parameters(layer.activation)]
            with torch.enable_grad():
                total = (activations * activation_gradient).sum()
                gradient, *parameter_gradients = differentiate(total, sources)
        unscaled_gradient = inputs.T @ gradient.T
        scale_gradient = torch.linalg.vecdot(unscaled_gradient, layer.weight)
        source_terms = scale_gradient * layer.input_scale
        gradients = [
            unscaled_gradient.mul_(scales),
            gradient.sum(1),
            torch.zeros_like(layer.source_scale).index_put_((layer.sources,), source_terms, True),
            scale_gradient * source_scales,
            logit_gradient @ members.mT,
            logit_gradient.sum(2, keepdim=True),
            *parameter_gradients,
        ]
        return LayerResult(loss, gradients, activations.detach().T)

    def _differentiate_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss of `logits` (members, outputs, rows), and its gradient for them.

        It is the cross-entropy in each group of outputs. If they are ordered, it adds
        `squared_error` times the squared error of their expectation.
        """
        group_shape = self.task.group_count, -1
        targets = targets.T.contiguous().unflatten(0, group_shape)
        log_probabilities = logits.unflatten(1, group_shape).log_softmax(2)
        loss = -(log_probabilities * targets).sum()
        probabilities = log_probabilities.exp_()
        gradient = probabilities - targets
        if (weights := self.error_weights) is not None:
            errors = (gradient * weights).sum(2, keepdim=True)
            deviations = weights - (probabilities * weights).sum(2, keepdim=True)
            factor = self.settings.squared_error
            loss += factor * errors.square().sum()
            gradient.addcmul_(deviations.mul_(probabilities), errors, value=2 * factor)
        term_count = gradient.numel() // gradient.shape[2]
        return loss / term_count, gradient.div_(term_count).flatten(1, 2)


def _list_parameters(activation: object) -> list[Tensor]:
    is_module = isinstance(activation, nn.Module)
    return list(get_trainable_parameters(activation).values()) if is_module else []  # type: ignore[arg-type]


def _count_members(width: int, member_width: int | str) -> int:
    """Return the largest divisor of `width` that leaves each member `member_width` units."""
    size = member_width if isinstance(member_width, int) else MIN_MEMBER_WIDTH
    return next(n for n in range(max(1, width // size), 0, -1) if width % n == 0)
