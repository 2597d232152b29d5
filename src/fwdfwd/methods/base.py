"""The base class of every method."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fwdfwd.core.image_shape import ImageShape
from fwdfwd.data.batches import Batch
from fwdfwd.errors import SettingsError
from fwdfwd.kernels.sparse_rows import OuterProduct, Rows, SparseRows
from fwdfwd.methods.settings import Settings
from fwdfwd.methods.step_state import Phase, Progress, StepState
from fwdfwd.nn.networks import Network
from fwdfwd.optim.optimizers import OPTIMIZERS, Gradient, LayerOptimizer
from fwdfwd.optim.schedules import expand_by_depth
from fwdfwd.tasks.base import Task

LayerT = TypeVar("LayerT", bound=nn.Module)

FLUSH_INTERVAL = 200  # In steps.


class ModelSpec(NamedTuple):
    """What a network is built for.

    Attributes:
        input_size: The number of features in a row of a batch.
        task: Gives the number of scores, and the loss.
        row_shape: The shape of a row before it was flattened.
        image_shape: The layout of a row, if the settings treat it as an image.
        held_layers: The indices of the layers that this process needs, or None for all.
    """

    input_size: int
    task: Task
    row_shape: tuple[int, ...]
    image_shape: ImageShape | None = None
    held_layers: range | None = None

    @property
    def output_size(self) -> int:
        return self.task.output_size

    def place_layers(self, layers: Iterable[LayerT]) -> Iterator[LayerT]:
        """Move each layer that is not held to the meta device, before the next one is built."""
        for index, layer in enumerate(layers):
            is_held = self.held_layers is None or index in self.held_layers
            yield layer if is_held else layer.to("meta")


class Diagnostics(NamedTuple):
    """What a report shows of a trained network's response to some rows.

    Attributes:
        activations: Each layer's output. A unit that is constant over them is reported as dead.
        goodness: Each layer's score for positives and for negatives, (layers, 2, rows).
        labelled_inputs: The rows with the true and the wrong label drawn in, (2, rows, features).
    """

    activations: Sequence[Tensor]
    goodness: Tensor | None = None
    labelled_inputs: Tensor | None = None


class Method(nn.Module):
    """A learning rule: it owns a network, its optimizers and any training-only buffers.

    A subclass sets `settings_class`, and implements `build_network` and `train_step`. Its
    `state_dict` must hold all that a resumed run needs.

    Attributes:
        optimizers: One for each layer.
        rate_scale: A further factor on the learning rates, which a stream lowers for small chunks.
    """

    settings_class: ClassVar[type[Settings]] = Settings

    @classmethod
    def build_network(cls, settings: Any, spec: ModelSpec) -> Network:
        """Return an untrained network on the CPU."""
        raise NotImplementedError(f"{cls.__name__} must define build_network.")

    def __init__(self, network: Network, settings: Settings, spec: ModelSpec) -> None:
        super().__init__()
        self.network = network
        self.settings = settings
        self.task = spec.task
        self.rate_scale = 1.0
        self.created_optimizers: list[LayerOptimizer] = []
        self.uses_global_rng = settings.uses_global_rng
        self.rate_schedule = settings.get_schedule("learning_rate_schedule")
        devices = [parameter.device for parameter in network.parameters()]
        device = next((device for device in devices if device.type != "meta"), devices[0])
        self.state = StepState(settings.seed, device)
        rates = expand_by_depth(settings.learning_rate, len(network.layers), "learning_rate")
        self.optimizers: list[LayerOptimizer] = nn.ModuleList(  # type: ignore[assignment]
            self.create_optimizer(layer, *self.get_layer_rates(index, rates[index]))
            for index, layer in enumerate(network.layers)
        )

    def train_step(self, batch: Batch, state: StepState) -> Tensor:
        """Update the network on one batch, with gradients disabled.

        Returns:
            The losses before the update, one for each of `get_loss_names`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define train_step.")

    def warn_about_settings(self) -> None:
        """Warn, before training starts, of settings under which the network may not learn."""

    def get_layer_rates(self, index: int, rate: float) -> tuple[float, float]:
        """Return the learning rates of the weights and the biases of layer `index`."""
        is_embedding = self.network.layers[index].is_embedding
        return self.settings.embedding_learning_rate if is_embedding else rate, rate

    def create_optimizer(
        self,
        module: nn.Module,
        rate: float | None = None,
        bias_rate: float | None = None,
        weight_decay: float | None = None,
    ) -> LayerOptimizer:
        """Return an optimizer for `module`. The defaults are the last layer's rate and decay."""
        settings = self.settings
        if rate is None:
            rate = expand_by_depth(settings.learning_rate, len(self.network.layers))[-1]
        optimizer = OPTIMIZERS[settings.optimizer](
            module,
            rate,
            rate if bias_rate is None else bias_rate,
            settings.weight_decay if weight_decay is None else weight_decay,
            torch.bfloat16 if settings.precision == "bfloat16" else None,
        )
        self.created_optimizers.append(optimizer)
        return optimizer

    def check_state(self) -> None:
        """Raise a `SettingsError` if a checkpoint would lack an optimizer or its parameters."""
        modules = set(self.modules())
        parameters = set(self.parameters())
        for optimizer in self.created_optimizers:
            if optimizer not in modules or not parameters.issuperset(optimizer.targets):
                raise SettingsError(
                    f"{type(self).__name__} has an optimizer or a trained module that checkpoints "
                    "would omit. Assign it to an attribute, or use nn.ModuleList for a list."
                )

    def plan_phases(self, step_count: int) -> list[Phase]:
        """Divide a run's steps into phases."""
        return [Phase(range(len(self.network.layers)), range(step_count))]

    def count_refit_epochs(self, labelled_batch_count: int) -> int:
        """Return the number of epochs on the labelled rows that follow the last, for a readout."""
        return 0

    def compute_factors(self, progress: Progress, phase_progress: Progress) -> dict[str, float]:
        """Return the values for `StepState.factors`, from the run's and the phase's progress."""
        return {"learning_rate": self.compute_rate_factor(phase_progress)}

    def compute_rate_factor(self, progress: Progress) -> float:
        """Return the product of the warm-up, the schedule and `rate_scale`."""
        warmup_steps = min(self.settings.warmup_steps, progress.steps // 5)
        warmup_factor = min(1.0, (progress.step + 1) / max(1, warmup_steps))
        factor = float(self.rate_schedule(progress.fraction))
        if not factor >= 0:
            raise SettingsError(f"learning_rate_schedule must give 0 or more, but gave {factor}.")
        return warmup_factor * factor * self.rate_scale

    def start_step(self, progress: Progress) -> None:
        """Update `state` for a step. All that depends on the step number happens here."""
        if progress.is_refit:
            phase = Phase(range(0), range(progress.steps))
        else:
            phase = next(p for p in self.plan_phases(progress.steps) if progress.step in p.steps)
        phase_progress = Progress(progress.step - phase.steps.start, len(phase.steps))
        self.state.update(progress.step, phase, self.compute_factors(progress, phase_progress))

    def finish_step(self, progress: Progress) -> None:
        """Do the periodic work that follows a step."""
        phase = self.state.phase
        if (progress.step - phase.steps.start + 1) % FLUSH_INTERVAL == 0:
            for index, optimizer in enumerate(self.optimizers):
                if index in phase.trainable_layers or index >= len(self.network.layers):
                    optimizer.flush_denormals()

    @torch.no_grad()
    def run_step(self, batch: Batch, progress: Progress) -> Tensor:
        """Take one whole step, and return its losses."""
        self.start_step(progress)
        losses = self.train_step(batch, self.state)
        if not isinstance(losses, Tensor):
            raise SettingsError(f"train_step must return a Tensor, got {type(losses).__name__}.")
        self.finish_step(progress)
        return losses

    @torch.no_grad()
    def finalize_epoch(self, total_losses: Tensor) -> tuple[Tensor, Tensor]:
        """End an epoch. Return its `total_losses`, and the largest magnitude of any weight."""
        for module in self.modules():
            if isinstance(module, LayerOptimizer):
                module.drop_cast_copies()
        weights = [w for w in self.network.parameters() if w.numel() and not w.is_meta]
        bounds = torch.stack([bound for weight in weights for bound in weight.aminmax()])
        return total_losses, bounds.abs().max()

    def get_loss_names(self, loss_count: int) -> list[str]:
        """Return a name for each of the `loss_count` losses of `train_step`."""
        depth = len(self.network.layers)
        if loss_count < depth:
            return ["output"] if loss_count == 1 else [f"loss {n + 1}" for n in range(loss_count)]
        names = [f"layer {index + 1}" for index in range(depth)]
        return names + ["readout"] * (loss_count - depth)

    def get_thresholds(self, fraction: float) -> list[float]:
        """Return each layer's goodness threshold after `fraction` of the run, if it has one."""
        return []

    def compute_diagnostics(self, inputs: Any, labels: Tensor) -> Diagnostics:
        """Measure the network for a report.

        Args:
            inputs: Features of some rows.
            labels: Each row's true label, and a wrong one: (2, rows).
        """
        activations = self.network.activities(inputs)
        if "goodness" not in self.network.modes:
            return Diagnostics(activations)
        layer_scores = self.network.compute_layer_scores(inputs)
        return Diagnostics(activations, layer_scores[:, torch.arange(len(inputs)), labels])


def differentiate(loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the gradient of `loss` for each of `parameters`, with zeros for an unused one."""
    if not loss.requires_grad:
        raise SettingsError(
            "The loss has no gradient. A custom activation, goodness or loss must be "
            "differentiable PyTorch. Anything else can go between layers, as `between`."
        )
    return torch.autograd.grad(loss, parameters, materialize_grads=True)


def differentiate_layer(
    loss: Tensor, parameters: Sequence[Tensor], inputs: Rows, preactivations: Tensor
) -> list[Gradient]:
    """Like `differentiate`, but the gradient of an embedding stays sparse.

    The first of `parameters` is the weight that mapped `inputs` to `preactivations`.
    """
    if not isinstance(inputs, SparseRows):
        return list(differentiate(loss, parameters))
    preactivation_gradient, *gradients = differentiate(loss, [preactivations, *parameters[1:]])
    return [OuterProduct(inputs, preactivation_gradient), *gradients]
