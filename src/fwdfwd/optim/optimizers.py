"""Adam, Muon and SGD for one layer, from explicit gradients, which may be bfloat16 or sparse.

The classes in `torch.optim` import the compiler stack, which takes longer than a small run, and
their bookkeeping costs as much as a small layer's update.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fwdfwd.kernels.private_api import apply_fused_adamw, apply_fused_sgd
from fwdfwd.kernels.products import multiply_matrices
from fwdfwd.kernels.sparse_rows import OuterProduct
from fwdfwd.nn.layers import Layer

Gradient = Tensor | OuterProduct | None
"""None leaves the parameter unchanged."""
Scalar = float | Tensor
"""A number, or in a step that a CUDA graph captures, a tensor on the device with no axes."""

MOMENTUM = 0.9
# Goodness is a mean over units, so a wide layer's gradients are tiny, and `eps` must be too.
ADAM_OPTIONS = {"beta1": MOMENTUM, "beta2": 0.99, "eps": 1e-12}
NEWTON_SCHULZ_STEPS = 3
MIN_KERNEL_SIZE = 1 << 16
MIN_MOMENT = 1e-28


class Update(NamedTuple):
    """The tensors for one parameter's update."""

    name: str
    parameter: Tensor
    gradient: Tensor
    moments: list[Tensor]


def get_trainable_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters of `module` that require a gradient, by name."""
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


class LayerOptimizer(nn.Module):
    """Updates one layer. It is a module, so that its moments are saved like any other buffer.

    An embedding's weight takes plain gradient steps, summed over the rows, with no moments and no
    decay, so that an update touches only the batch's terms. Rare terms then change least, which
    generalises better than Adam's equal steps. For any other parameter, a sparse gradient updates
    only its own rows of the values and of the moments, as in `torch.optim.SparseAdam`.

    Args:
        layer: Any module.
        learning_rate: The rate of its weights.
        bias_learning_rate: The rate of its biases, which have no weight decay.
        weight_decay: The decay of its weights.
        dtype: The dtype of the layer's products, if it is not the parameters' own.

    Attributes:
        table_rate: The rate of a table with a sparse tensor as its gradient. The method sets it
            before each step, and no factor applies to it.
    """

    moment_types: tuple[str, ...]
    steps: Tensor
    table_rate = 0.0

    def __init__(
        self,
        layer: nn.Module,
        learning_rate: float,
        bias_learning_rate: float,
        weight_decay: float,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        parameters = get_trainable_parameters(layer)
        self.layer = [layer]  # In a list, to keep the layer out of this module's `state_dict`.
        self.dtype = dtype
        self.names = list(parameters)
        self.targets = list(parameters.values())
        self.cast_copies: dict[str, Tensor] = {}
        # Parameters with equal rates and decay are updated in one call.
        self.groups: dict[tuple[float, float], list[int]] = {}
        self.moment_names: list[list[str]] = []
        for index, (name, parameter) in enumerate(parameters.items()):
            is_bias = layer.is_bias(name) if isinstance(layer, Layer) else parameter.ndim < 2
            group = (bias_learning_rate, 0.0) if is_bias else (learning_rate, weight_decay)
            if isinstance(layer, Layer):
                rate_factor, decay_factor = layer.get_optimizer_factors(name)
                group = rate_factor * group[0], decay_factor * group[1]
            self.groups.setdefault(group, []).append(index)
            moment_types = self._get_moment_types(layer, name, parameter)
            self.moment_names.append([f"{moment}_{index}" for moment in moment_types])
            for moment_name in self.moment_names[-1]:
                self.register_buffer(moment_name, parameter.new_zeros(parameter.shape))
        device = self.targets[0].device if self.targets else None
        self.register_buffer("steps", torch.zeros((), device=device))

    @torch.no_grad()
    def apply_gradients(self, gradients: Sequence[Gradient], rate_factor: Scalar) -> None:
        """Take one step.

        Args:
            gradients: One for each of `targets`, the layer's trainable parameters.
            rate_factor: Multiplies the learning rates.
        """
        if len(gradients) != len(self.targets):
            raise ValueError(f"Expected {len(self.targets)} gradients, got {len(gradients)}.")
        self.steps.add_(1)
        for (base_rate, decay), indices in self.groups.items():
            rate = base_rate * rate_factor
            updates = []
            for index in indices:
                gradient = gradients[index]
                parameter = self.targets[index]
                if isinstance(gradient, OuterProduct):
                    gradient.add_to(parameter, -float(rate) * len(gradient.rows))
                elif gradient is not None:
                    moments: list[Any] = [self._buffers[name] for name in self.moment_names[index]]
                    update = Update(self.names[index], parameter, gradient, moments)
                    if gradient.is_sparse:
                        self._apply_sparse_update(update, rate, decay)
                        continue
                    update = update._replace(gradient=gradient.contiguous())
                    if not self._apply_special_update(update, rate, decay):
                        updates.append(update)
            if updates:
                self._apply_fused_updates(updates, rate, decay)

    def flush_denormals(self) -> None:
        """Zero tiny moments. An inactive unit's decay into denormals, which are slow on a CPU."""
        for name, moment in self.named_buffers(recurse=False):
            # An operation on another process's layer would import the compiler stack.
            if name != "steps" and not moment.is_meta:
                torch.hardshrink(moment, MIN_MOMENT, out=moment)

    def drop_cast_copies(self) -> None:
        """Delete the weights' bfloat16 copies, so that other code may change the weights."""
        for name in list(self.cast_copies):
            self._publish_cast_copy(name, None)
        self.cast_copies.clear()

    def _get_moment_types(self, layer: nn.Module, name: str, parameter: Tensor) -> tuple[str, ...]:
        return () if _is_table(layer, name) else self.moment_types

    def _apply_sparse_update(self, update: Update, rate: Scalar, decay: float) -> None:
        gradient = update.gradient.coalesce()
        indices = gradient.indices()[0]
        if not update.moments:
            update.parameter.index_add_(0, indices, gradient.values(), alpha=-self.table_rate)
            return
        tensors = [update.parameter, *update.moments]
        rows = [tensor.index_select(0, indices) for tensor in tensors]
        row_update = Update(update.name, rows[0], gradient.values(), rows[1:])
        self._apply_fused_updates([row_update], rate, decay)
        for tensor, updated_rows in zip(tensors, rows, strict=True):
            tensor.index_copy_(0, indices, updated_rows)

    def _get_cast_copy(self, update: Update) -> Tensor | None:
        """Return the bfloat16 copy that a CPU kernel maintains, or None if no kernel applies."""
        weight = update.parameter
        if not (self.dtype and weight.is_cpu and weight.ndim == 2):
            return None
        if weight.numel() >= MIN_KERNEL_SIZE and update.name not in self.cast_copies:
            self.cast_copies[update.name] = weight.to(self.dtype)
            self._publish_cast_copy(update.name, self.cast_copies[update.name])
        return self.cast_copies.get(update.name)

    def _publish_cast_copy(self, name: str, copy: Tensor | None) -> None:
        if hasattr(self.layer[0], buffer_name := f"{name}_bfloat16"):
            setattr(self.layer[0], buffer_name, copy)

    def _apply_special_update(self, update: Update, rate: Scalar, decay: float) -> bool:
        """Update a parameter that the fused step does not suit. Return whether this is one."""
        raise NotImplementedError

    def _apply_fused_updates(self, updates: list[Update], rate: Scalar, decay: float) -> None:
        raise NotImplementedError


class Adam(LayerOptimizer):
    """Adam with decoupled weight decay."""

    moment_types = ("mean", "square")

    def _apply_special_update(self, update: Update, rate: Scalar, decay: float) -> bool:
        if (copy := self._get_cast_copy(update)) is None:
            return False
        from fwdfwd.kernels.updates import apply_adam_step

        options = {"lr": float(rate), "weight_decay": decay, **ADAM_OPTIONS}
        _, weight, gradient, moments = update
        apply_adam_step(weight, gradient, moments, copy, float(self.steps), **options)
        return True

    def _apply_fused_updates(self, updates: list[Update], rate: Scalar, decay: float) -> None:
        apply_fused_adamw(
            [update.parameter for update in updates],
            [update.gradient.to(update.parameter.dtype) for update in updates],
            [update.moments[0] for update in updates],
            [update.moments[1] for update in updates],
            self.steps,
            lr=rate,
            weight_decay=decay,
            **ADAM_OPTIONS,
        )


class Muon(Adam):
    """Nesterov momentum with its singular values brought near 1 (Jordan et al. 2024).

    The step is scaled to the size of Adam's, so that the same rates suit both. Parameters other
    than hidden weights take Adam's steps.
    """

    def _get_moment_types(self, layer: nn.Module, name: str, parameter: Tensor) -> tuple[str, ...]:
        moment_types = super()._get_moment_types(layer, name, parameter)
        hidden_weights = layer.get_hidden_weights() if isinstance(layer, Layer) else []
        return moment_types[:1] if any(parameter is w for w in hidden_weights) else moment_types

    def _apply_special_update(self, update: Update, rate: Scalar, decay: float) -> bool:
        if len(update.moments) > 1:
            return super()._apply_special_update(update, rate, decay)
        weight = update.parameter
        gradient = update.gradient.to(weight.dtype)
        momentum = update.moments[0].lerp_(gradient, 1 - MOMENTUM)
        direction = gradient.lerp(momentum, MOMENTUM).flatten(1)
        member_count = getattr(self.layer[0], "member_count", 1)
        if member_count > 1:
            direction = direction.unflatten(1, (member_count, -1)).transpose(0, 1).contiguous()
        norms = direction.norm(dim=(1, 2), keepdim=True) if member_count > 1 else direction.norm()
        direction = direction.div_(norms.clamp_min(1e-30)).to(self.dtype or weight.dtype)
        is_tall = direction.shape[-2] >= direction.shape[-1]
        step = _orthogonalise(direction) if is_tall else _orthogonalise(direction.mT).mT
        step_size = -rate * 0.2 * max(step.shape[-2:]) ** 0.5
        step = step.transpose(0, 1) if member_count > 1 else step
        weight.mul_(1 - rate * decay)
        if isinstance(step_size, Tensor):
            weight.addcmul_(step.reshape(weight.shape), step_size)
        else:
            weight.add_(step.reshape(weight.shape), alpha=step_size)
        return True


class SGD(LayerOptimizer):
    """Hinton's smoothed SGD: V ← 0.9V + 0.1(G + λW), then W ← W − ηV."""

    moment_types = ("mean",)

    def _apply_special_update(self, update: Update, rate: Scalar, decay: float) -> bool:
        if (copy := self._get_cast_copy(update)) is None:
            return False
        from fwdfwd.kernels.updates import apply_sgd_step

        _, weight, gradient, (mean,) = update
        apply_sgd_step(weight, gradient, mean, copy, float(rate), MOMENTUM, decay)
        return True

    def _apply_fused_updates(self, updates: list[Update], rate: Scalar, decay: float) -> None:
        apply_fused_sgd(
            [update.parameter for update in updates],
            [update.gradient.to(update.parameter.dtype) for update in updates],
            [update.moments[0] for update in updates],
            lr=rate,
            momentum=MOMENTUM,
            dampening=MOMENTUM,
            weight_decay=decay,
        )


OPTIMIZERS: dict[str, type[LayerOptimizer]] = {"adam": Adam, "muon": Muon, "sgd": SGD}


def _is_table(layer: nn.Module, name: str) -> bool:
    return isinstance(layer, Layer) and layer.is_table(name)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Apply Newton-Schulz iterations to a `matrix`, or to a batch of them.

    Each must have norm 1, and no more columns than rows.
    """
    is_batch = matrix.ndim == 3
    multiply: Any = torch.bmm if is_batch else multiply_matrices
    add_product: Any = torch.baddbmm if is_batch else torch.addmm
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = multiply(matrix.mT, matrix)
        factor = add_product(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal(0, -2, -1).add_(3.4445)
        matrix = multiply(matrix, factor)
    return matrix
