"""The paper's network, which takes the label as part of its input."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from fwdfwd.nn.goodness import NORMALISATIONS
from fwdfwd.nn.layers import Dense
from fwdfwd.nn.networks import Inference, LayerChoice, ReadoutNetwork


class TwoPassNetwork(ReadoutNetwork):
    """Each layer's goodness scores a pair of an input and a label.

    Args:
        layers: The layers, in order.
        classes: The number of labels.
        label: "overlay" replaces the first `classes` features with the one-hot label. "append"
            adds it after them, so the first layer needs `classes` more inputs.
        label_strength: The one-hot label's non-zero value.
        readout_layers: The layers whose outputs the readout takes.
        voters: The layers whose goodness is summed by default.
    """

    modes = ("readout", "goodness")

    def __init__(
        self,
        layers: Iterable[Dense],
        classes: int,
        label: Literal["overlay", "append"] = "append",
        label_strength: float = 1.0,
        readout_layers: LayerChoice = "all",
        voters: LayerChoice = "all",
    ) -> None:
        super().__init__(layers, classes, readout_layers, voters)
        self.label = label
        self.label_strength = label_strength

    def embed(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return a copy of `x` that contains labels.

        Args:
            x: Shape (rows, features).
            labels: Class indices of shape (rows,), or None for a uniform, neutral label.
        """
        code = x.new_zeros(x.shape[0], self.output_size)
        if labels is None:
            code = code + self.label_strength / self.output_size
        else:
            code = code.scatter(1, labels[:, None], self.label_strength)
        parts = [code, x[:, self.output_size :]] if self.label == "overlay" else [x, code]
        return torch.cat(parts, 1)

    def score_layer(self, index: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        # The state is each row's activations with each label: (rows, classes, width).
        layer = self.layers[index]
        activations = layer(inputs.flatten(0, 1)) if index else self._apply_first_layer(inputs)
        shape = -1, self.output_size
        return layer.goodness(activations).unflatten(0, shape), activations.unflatten(0, shape)

    def get_label_inputs(self) -> range:
        start = 0 if self.label == "overlay" else len(self.layers[0].weight) - self.output_size
        return range(start, start + self.output_size)

    def count_passes(self, mode: Inference) -> int:
        return self.output_size if mode == "goodness" else 1

    def estimate_row_size(self, mode: Inference) -> int:
        widest = max(max(layer.weight.shape) for layer in self.layers)
        return widest * (2 * self.output_size if mode == "goodness" else len(self.layers))

    def _apply_first_layer(self, inputs: Tensor) -> Tensor:
        """Return the activations of each row with each label, (rows · classes, width)."""
        layer = self.layers[0]
        labels = torch.arange(self.output_size, device=inputs.device)
        if not (layer.is_built_in and layer.normalise in NORMALISATIONS.values()):
            copies = inputs[:, None].expand(-1, self.output_size, -1).flatten(0, 1)
            return layer(self.embed(copies, labels.repeat(inputs.shape[0])))
        # Another label only swaps two inputs, so all labels can share one product.
        inputs = layer.normalise(self.embed(inputs, labels[:1].expand(inputs.shape[0])))
        start = self.get_label_inputs().start
        label_weights = layer.weight[start : start + self.output_size]
        differences = (label_weights - label_weights[0]).to(inputs.dtype)
        label_values = inputs[:, start] - inputs[:, start + 1]
        shared = layer.multiply_weight(inputs)[:, None]
        preactivations = shared.addcmul(label_values[:, None, None], differences)
        return layer.activate(preactivations.flatten(0, 1))
