"""Training on positive and negative samples: the loss, the sampler of negatives, and a readout."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from fwdfwd.core.strict import NonNegative
from fwdfwd.data.batches import NO_LABEL
from fwdfwd.data.dataset import Split
from fwdfwd.errors import SettingsError
from fwdfwd.methods.base import FLUSH_INTERVAL, Method, ModelSpec
from fwdfwd.methods.settings import GoodnessSettings, LayerSelection
from fwdfwd.methods.step_state import Progress, StepState
from fwdfwd.nn.activations import compute_goodness_limit
from fwdfwd.nn.components import BUILT_IN, create_component, filter_arguments
from fwdfwd.nn.networks import ReadoutNetwork, select_layers
from fwdfwd.optim.schedules import ByDepth, Schedule, expand_by_depth


class ContrastSettings(GoodnessSettings):
    samplers: ClassVar[tuple[str, ...]] = "random", "hard"

    negatives: str = "random"
    loss: str = "threshold"
    threshold: ByDepth = 0.5
    threshold_schedule: Schedule | str = Schedule()
    readout_layers: LayerSelection = "all"
    readout_learning_rate: NonNegative = 3e-3
    readout_weight_decay: NonNegative = 0.1

    @model_validator(mode="after")
    def _check_contrast(self) -> Self:
        expand_by_depth(self.threshold, self.depth, "threshold")
        select_layers(self.readout_layers, self.depth)
        if self.negatives in BUILT_IN["negatives"].keys() - self.samplers:
            raise SettingsError(
                f"negatives: the {self.method} method takes {' or '.join(self.samplers)}, not "
                f"{self.negatives}."
            )
        return self

    @property
    def negatives_need_logits(self) -> bool:
        return bool(filter_arguments(create_component("negatives", self.negatives), logits=0))

    @property
    def has_threshold(self) -> bool:
        return bool(filter_arguments(create_component("loss", self.loss), threshold=0))

    def get_inactive_settings(self) -> dict[str, str]:
        keys = [] if self.has_threshold else ["threshold", "threshold_schedule"]
        reason = f"the {self.loss} loss has no threshold"
        return super().get_inactive_settings() | dict.fromkeys(keys, reason)

    def get_pipeline_obstacle(self) -> str | None:
        if not self.negatives_need_logits:
            return None
        return (
            f"negatives={self.negatives} uses the readout, which needs every layer's output "
            "(negatives=random does not)"
        )

    def check_data(self, train: Split) -> None:
        if self.is_sparse:
            raise SettingsError(
                f"The {self.method} method needs dense inputs. Use its own recipe, or for text set "
                "vectors=word2vec, or to a file."
            )


class ContrastiveMethod(Method):
    """Each layer raises its goodness for positives and lowers it for negatives."""

    network: ReadoutNetwork
    settings: ContrastSettings

    def __init__(self, network: ReadoutNetwork, settings: ContrastSettings, spec: ModelSpec):
        super().__init__(network, settings, spec)
        self.readout_optimizer = self.create_optimizer(
            network.readout,
            settings.readout_learning_rate,
            weight_decay=settings.readout_weight_decay,
        )
        self.thresholds = expand_by_depth(settings.threshold, settings.depth, "threshold")
        self.threshold_schedule = settings.get_schedule("threshold_schedule")
        self.loss = create_component("loss", settings.loss)
        self.sampler = create_component("negatives", settings.negatives)
        self.loss_parameters = set(filter_arguments(self.loss, threshold=0, sharpness=0))
        self.sampler_parameters = set(
            filter_arguments(self.sampler, classes=0, logits=0, picture=0, generator=0)
        )

    def warn_about_settings(self) -> None:
        """Warn of a threshold that a bounded activation cannot reach."""
        if not (self.settings.has_threshold and self.settings.goodness == "mean-square"):
            return
        peak_factor = max(self.threshold_schedule(tenth / 10) for tenth in range(11))
        layer = next(layer for layer in self.network.layers if not layer.weight.is_meta)
        limit = compute_goodness_limit(layer.activation, layer.weight.device)
        for number, threshold in enumerate(self.thresholds, 1):
            if threshold * peak_factor >= limit:
                warnings.warn(
                    f"The threshold reaches {threshold * peak_factor:g} in layer {number}, but "
                    f"goodness with {self.settings.activation} stays below {limit:g}, so positives "
                    "cannot pass.",
                    stacklevel=2,
                )
                return

    def get_thresholds(self, fraction: float) -> list[float]:
        factor = self.threshold_schedule(fraction)
        return [factor * value for value in self.thresholds] if self.settings.has_threshold else []

    def compute_factors(self, progress: Progress, phase_progress: Progress) -> dict[str, float]:
        return super().compute_factors(progress, phase_progress) | {
            "readout_learning_rate": self.compute_rate_factor(progress),
            "threshold": self.threshold_schedule(phase_progress.fraction),
        }

    def finish_step(self, progress: Progress) -> None:
        super().finish_step(progress)
        if (progress.step + 1) % FLUSH_INTERVAL == 0:
            self.readout_optimizer.flush_denormals()

    def compute_layer_loss(
        self, index: int, goodness: Sequence[Tensor], state: StepState
    ) -> Tensor:
        """Return the mean loss of layer `index`, given the goodness of positives and negatives."""
        arguments: dict[str, Any] = {}
        if "threshold" in self.loss_parameters:
            arguments["threshold"] = self.thresholds[index] * state.factors["threshold"]
        if "sharpness" in self.loss_parameters:
            arguments["sharpness"] = self.settings.get_sharpness(index)
        return self.loss(*goodness, **arguments).mean()

    def draw_negatives(self, positives: Tensor, state: StepState, **arguments: Any) -> Tensor:
        """Call the sampler on `positives`, with those of `arguments` that it declares."""
        arguments["classes"] = self.network.output_size
        arguments["generator"] = state.get_generator("negatives")
        arguments = {k: v for k, v in arguments.items() if k in self.sampler_parameters}
        return torch.as_tensor(self.sampler(positives, **arguments)).to(positives)

    def draw_wrong_labels(self, labels: Tensor, state: StepState, **arguments: Any) -> Tensor:
        """Return a wrong label for each of `labels`, and validate those of a custom sampler."""
        wrong_labels = self.draw_negatives(labels, state, **arguments)
        class_count = self.network.output_size
        if self.settings.negatives not in BUILT_IN["negatives"] and (
            wrong_labels.shape != labels.shape
            or ((wrong_labels == labels) | (wrong_labels < 0) | (wrong_labels >= class_count)).any()
        ):
            raise SettingsError(
                f"{self.settings.negatives} must give each row a wrong label, from 0 to "
                f"{class_count - 1}, and never its own."
            )
        return wrong_labels

    def train_readout(
        self, activations: Sequence[Tensor], labels: Tensor, state: StepState
    ) -> tuple[Tensor, Tensor]:
        """Update the readout on the labelled rows. Return its logits and loss before the update."""
        with torch.enable_grad():
            logits = self.network.apply_readout(activations)
            total = self.task.compute_loss(logits, labels, self.settings.smoothing, "sum")
            loss = total / (labels != NO_LABEL).sum().clamp_min(1)
        gradients = torch.autograd.grad(loss, self.readout_optimizer.targets)
        self.readout_optimizer.apply_gradients(gradients, state.factors["readout_learning_rate"])
        return logits.detach(), loss.detach()
