"""The interface of a layer, and the dense layers."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fwdfwd.errors import SettingsError
from fwdfwd.kernels.int8 import QuantisedMatrix, multiply_int8
from fwdfwd.kernels.products import apply_linear
from fwdfwd.kernels.sparse_rows import Rows
from fwdfwd.nn.activations import ACTIVATIONS, Activation
from fwdfwd.nn.goodness import NORMALISATIONS, Goodness, Normalisation, mean_square

Component = TypeVar("Component")

MAX_CHUNK_ACTIVATIONS = 1 << 24


class Layer(nn.Module):
    """A unit of a `Network`: `Dense`, `Conv`, or a `Block` around any module.

    The forward pass has two halves, so that a layer's scores and its output can share `project`.

    Attributes:
        is_embedding: Whether the inputs are `SparseRows`.
        may_modify_inputs: Whether `project` may work in place, so that inputs that are needed
            afterwards must be copied.
        member_count: The number of equal groups of a weight's columns that Muon treats separately.
    """

    is_embedding = False
    may_modify_inputs = False
    member_count = 1

    @property
    def output_size(self) -> int:
        """The number of values in one row's output."""
        raise NotImplementedError

    @property
    def summary_size(self) -> int:
        """The number of values in one row's summary."""
        raise NotImplementedError

    @property
    def multiply_count(self) -> int:
        """The approximate number of multiplications for one row."""
        raise NotImplementedError

    def forward(self, inputs: Any) -> Tensor:
        return self.activate(self.project(inputs))

    def project(self, inputs: Any) -> Tensor:
        """Return the pre-activations, of shape (rows, ...)."""
        raise NotImplementedError

    def activate(self, preactivations: Tensor) -> Tensor:
        """Return the next layer's input, given the result of `project`."""
        raise NotImplementedError

    def compute_scores(self, preactivations: Tensor) -> Tensor:
        """Return each label's score, (rows, classes), given the result of `project`."""
        raise NotImplementedError

    def compute_training_scores(
        self, preactivations: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return scores and targets for the loss. A layer may score only some of the labels."""
        return self.compute_scores(preactivations), targets

    def summarise(self, activations: Tensor) -> Tensor:
        """Reduce the layer's output to features of shape (rows, summary_size)."""
        return activations

    def split_units(self, activations: Tensor) -> Tensor:
        """View the layer's output as (samples, units), where a channel counts as one unit."""
        raise NotImplementedError

    def get_hidden_weights(self) -> list[Tensor]:
        """Return the weight matrices and filters, without biases, heads or `nn.Embedding`."""
        raise NotImplementedError

    def is_bias(self, name: str) -> bool:
        """Return whether the parameter `name` takes the bias learning rate and no weight decay."""
        return name.endswith("bias")

    def get_optimizer_factors(self, name: str) -> tuple[float, float]:
        """Return factors on the learning rate and the weight decay of the parameter `name`."""
        return 1.0, 1.0

    def is_table(self, name: str) -> bool:
        """Return whether the parameter `name` is a lookup table that takes plain gradient steps."""
        return self.is_embedding and name == "weight"


class Dense(Layer):
    """Computes activation(normalise(inputs) @ weight + bias), in the dtype of its inputs.

    The weight has shape (inputs, width), the transpose of `nn.Linear`'s, so that a zero input
    skips a whole row of it. A subclass overrides `project` or `activate`, never `forward`.

    Args:
        inputs: The number of input features.
        width: The number of units.
        activation: A name or a callable.
        normalise: A name or a callable, applied to the inputs.
        goodness: A function from activations (..., width) to shape (...).
        generator: The source of the initial weights.
        embedding: Whether the inputs are `SparseRows`, which are not normalised. The weight then
            starts at zero, so that a rare input adds no noise, and the bias starts at random, to
            break the symmetry between units.
    """

    weight_bfloat16: Tensor | None

    def __init__(
        self,
        inputs: int,
        width: int,
        activation: str | Activation = "relu",
        normalise: str | Normalisation = "rms",
        goodness: Goodness = mean_square,
        generator: torch.Generator | None = None,
        embedding: bool = False,
    ) -> None:
        super().__init__()
        self.activation = resolve_name(activation, ACTIVATIONS)
        self.normalise = resolve_name("none" if embedding else normalise, NORMALISATIONS)
        self.goodness = goodness
        self.is_embedding = embedding
        if embedding:
            weight = torch.zeros(inputs, width)
            bias = torch.rand(width, generator=generator)
        else:
            weight = torch.randn(inputs, width, generator=generator).div_(math.sqrt(inputs))
            bias = torch.zeros(width)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)
        # During an epoch, the optimizer's CPU kernel keeps this copy up to date.
        self.register_buffer("weight_bfloat16", None, persistent=False)
        self.weight_int8: QuantisedMatrix | None = None

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    @property
    def output_size(self) -> int:
        return self.width

    @property
    def summary_size(self) -> int:
        return self.width

    @property
    def multiply_count(self) -> int:
        return self.width if self.is_embedding else self.weight.numel()

    @property
    def is_built_in(self) -> bool:
        return type(self) in (Dense, LabelDense)

    @property
    def has_closed_form(self) -> bool:
        """Whether this is a built-in ReLU layer, whose gradient needs no autograd."""
        return self.is_built_in and self.activation is torch.relu and self.goodness is mean_square

    @property
    def has_kernel(self) -> bool:
        """Whether a compiled CPU loop can replace `compute_label_goodness` and its gradient."""
        return self.has_closed_form and self.bias.is_cpu and self.bias.element_size() >= 4

    def forward(self, inputs: Rows) -> Tensor:
        preactivations = self.project(inputs)
        if type(self) is Dense and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            # Nothing else refers to the pre-activations, so they can be overwritten.
            return self._apply_activation(preactivations.add_(self.bias.to(preactivations.dtype)))
        return self.activate(preactivations)

    def project(self, inputs: Rows) -> Tensor:
        """Return normalise(inputs) @ weight, of shape (rows, width)."""
        return self.multiply_weight(self.normalise(inputs))

    def get_weight(self, operand: Rows) -> Tensor:
        """Return the weight, or its bfloat16 copy if that exists and `operand` is bfloat16."""
        is_bfloat16 = isinstance(operand, Tensor) and operand.dtype == torch.bfloat16
        copy = self.weight_bfloat16 if is_bfloat16 else None
        return self.weight if copy is None else copy

    def multiply_weight(self, inputs: Rows) -> Tensor:
        """Return `inputs` @ weight, through the weight's int8 or bfloat16 copy if it has one."""
        if self.weight_int8 and isinstance(inputs, Tensor) and not torch.compiler.is_compiling():
            return multiply_int8(inputs, self.weight_int8)
        return apply_linear(inputs, self.weight, self.weight_bfloat16)

    def activate(self, preactivations: Tensor) -> Tensor:
        return self._apply_activation(preactivations + self.bias.to(preactivations.dtype))

    def split_units(self, activations: Tensor) -> Tensor:
        return activations.reshape(-1, self.width)

    def get_hidden_weights(self) -> list[Tensor]:
        return [self.weight]

    def compute_goodness(self, activations: Tensor) -> Tensor:
        """Apply the goodness function to `activations` (..., width), and validate its shape."""
        goodness = self.goodness(activations)
        if not isinstance(goodness, Tensor):
            raise SettingsError(f"goodness must return a Tensor, got {type(goodness).__name__}.")
        if goodness.shape != activations.shape[:-1]:
            raise SettingsError(
                "goodness must reduce the last axis, as h.mean(-1) does: expected shape "
                f"{tuple(activations.shape[:-1])}, got {tuple(goodness.shape)}."
            )
        return goodness

    def compute_label_goodness(self, preactivations: Tensor, biases: Tensor) -> Tensor:
        """Compute goodness(activation(preactivations + bias)) for each label's bias.

        Args:
            preactivations: Shape (rows, width).
            biases: Shape (classes, width).

        Returns:
            Shape (rows, classes).
        """
        dtype = preactivations.dtype
        if torch.compiler.is_compiling():  # The row count is symbolic, so it cannot be split.
            return self.goodness(self.activation(preactivations[:, None] + biases.to(dtype)))
        if self.has_kernel and not torch.is_grad_enabled():
            from fwdfwd.kernels.label_goodness import compute_label_goodness

            return compute_label_goodness(preactivations.to(biases.dtype), biases)
        biases = biases.to(dtype)
        chunks = preactivations.split(max(1, MAX_CHUNK_ACTIVATIONS // biases.numel()))
        return torch.cat(
            [self.compute_goodness(self.activation(chunk[:, None] + biases)) for chunk in chunks]
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, {self.width}"

    def _apply_activation(self, temporary: Tensor) -> Tensor:
        return temporary.relu_() if self.activation is torch.relu else self.activation(temporary)


class LabelDense(Dense):
    """A dense layer with a bias for each of `classes` labels, so one product scores them all.

    With z = normalise(inputs) @ weight, label c has goodness(activation(z + bias[c])). The next
    layer gets activation(z + the mean bias), which carries no information on the true label.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        classes: int,
        activation: str | Activation = "relu",
        normalise: str | Normalisation = "rms",
        goodness: Goodness = mean_square,
        generator: torch.Generator | None = None,
        embedding: bool = False,
    ) -> None:
        super().__init__(inputs, width, activation, normalise, goodness, generator, embedding)
        self.weight.data *= 2
        # A wide layer starts with most units inactive, which is as accurate and much faster.
        self.bias = nn.Parameter(torch.randn(classes, width, generator=generator))
        self.bias.data -= min(1, width / 400)

    def activate(self, preactivations: Tensor) -> Tensor:
        return self._apply_activation(preactivations + self.bias.mean(0).to(preactivations.dtype))

    def compute_scores(self, preactivations: Tensor) -> Tensor:
        return self.compute_label_goodness(preactivations, self.bias)


def resolve_name(component: str | Component, known: Mapping[str, Component]) -> Component:
    if not isinstance(component, str):
        return component
    if component not in known:
        raise SettingsError(f"Unknown name {component!r}. Pass a callable, or: {', '.join(known)}.")
    return known[component]
