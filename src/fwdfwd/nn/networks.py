"""Networks: stacks of layers that predict. Training belongs to `fwdfwd.methods`."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.errors import SettingsError
from fwdfwd.nn.goodness import unit_rms
from fwdfwd.nn.layers import Dense, Layer

Inference = Literal["readout", "goodness"]
LayerChoice = Literal["all", "after-first", "last"] | Sequence[int]


def select_layers(choice: LayerChoice, depth: int) -> list[int]:
    """Convert a keyword, or layer numbers that start at 1, to indices below `depth`."""
    if isinstance(choice, str):
        start = {"all": 0, "after-first": min(1, depth - 1), "last": depth - 1}.get(choice)
        if start is not None:
            return list(range(start, depth))
    elif isinstance(choice, Sequence) and choice and all(n in range(1, depth + 1) for n in choice):
        return sorted({int(number) - 1 for number in choice})
    raise SettingsError(
        f"Choose layers as all, after-first, last or numbers from 1 to {depth}, not {choice!r}."
    )


class Network(nn.Module):
    """Maps inputs (rows, ...) to scores (rows, classes). The highest score is the prediction.

    There are two inference modes. "readout" applies one classifier, and "goodness" sums the scores
    that the voting layers each give. A subclass lists its `modes`, with the default first.

    Args:
        layers: The layers, in order.
        classes: The number of scores for each row.
        voters: The layers whose scores are summed by default.
    """

    modes: tuple[Inference, ...]
    supports_early_exit = True

    def __init__(self, layers: Iterable[Layer], classes: int, voters: LayerChoice = "all") -> None:
        super().__init__()
        self.layers: Sequence[Layer] = nn.ModuleList(layers)  # type: ignore[assignment]
        self.output_size = classes
        self.inference = self.modes[0]
        self.voters = voters

    def forward(
        self, inputs: Tensor, inference: Inference | None = None, voters: LayerChoice | None = None
    ) -> Tensor:
        """Return scores of shape (rows, classes), by the given or the default mode and voters."""
        if self.select_mode(inference, voters) == "readout":
            return self.compute_readout_scores(inputs)
        return self.compute_voted_scores(inputs, voters)

    def select_mode(self, inference: Inference | None, voters: LayerChoice | None) -> Inference:
        """Validate and return the mode of a request. Passing `voters` implies goodness."""
        mode = inference or (self.inference if voters is None else "goodness")
        if mode not in self.modes:
            raise SettingsError(
                f"This network classifies by {' or '.join(self.modes)}, not {mode}."
            )
        if mode == "readout" and voters is not None:
            raise SettingsError("Voting layers can be chosen only for inference by goodness.")
        return mode

    def get_voting_layers(self, voters: LayerChoice | None = None) -> list[int]:
        """Return the indices of `voters`, or of the default voters."""
        return select_layers(self.voters if voters is None else voters, len(self.layers))

    def sum_votes(self, layer_scores: Tensor, voters: LayerChoice | None = None) -> Tensor:
        """Sum `layer_scores` (layers, rows, classes) over the voting layers."""
        first, *rest = (layer_scores[index] for index in self.get_voting_layers(voters))
        return sum(rest, first)

    def compute_voted_scores(self, inputs: Tensor, voters: LayerChoice | None) -> Tensor:
        """Return the sum of the voting layers' scores, (rows, classes)."""
        return self.sum_votes(self.compute_layer_scores(inputs), voters)

    def compute_readout_scores(self, inputs: Tensor) -> Tensor:
        """Return the readout's logits, (rows, classes)."""
        raise NotImplementedError

    def compute_layer_scores(self, inputs: Tensor) -> Tensor:
        """Return each layer's score for each label, (layers, rows, classes)."""
        return torch.stack(self.compute_span_scores(inputs, range(len(self.layers)))[0])

    def compute_span_scores(self, inputs: Any, span: range) -> tuple[list[Tensor], Tensor]:
        """Return the scores of the layers in `span`, and the input of the layer after them."""
        layer_scores = []
        for index in span:
            scores, state = self.score_layer(index, inputs)
            layer_scores.append(scores)
            is_last = index + 1 == len(self.layers)
            inputs = state if is_last else self.compute_next_inputs(index, state)
        return layer_scores, inputs

    def score_layer(self, index: int, inputs: Any) -> tuple[Tensor, Tensor]:
        """Return one layer's scores (rows, classes), and its state (rows, ...)."""
        raise NotImplementedError

    def compute_next_inputs(self, index: int, state: Tensor) -> Tensor:
        """Return the input of layer `index` + 1, given some rows of the state of layer `index`."""
        return state.detach()

    def embed(self, inputs: Tensor) -> Tensor:
        """Return the first layer's input for rows without a label."""
        return inputs

    def activities(self, inputs: Tensor, span: range | None = None) -> list[Tensor]:
        """Return the output of each layer, or of those in `span`. No gradient crosses layers."""
        outputs: list[Tensor] = []
        for index in span or range(len(self.layers)):
            layer = self.layers[index]
            inputs = outputs[-1].detach() if outputs else inputs
            outputs.append(layer(inputs.clone() if layer.may_modify_inputs else inputs))
        return outputs

    def extract_features(self, inputs: Tensor) -> Tensor:
        """Concatenate every layer's summary, each at unit RMS, to shape (rows, features)."""
        pairs = zip(self.layers, self.activities(self.embed(inputs)), strict=True)
        return torch.cat([unit_rms(layer.summarise(outputs)) for layer, outputs in pairs], 1)

    def get_label_inputs(self) -> range:
        """Return the indices of the first layer's inputs that hold a label."""
        return range(0)

    def count_passes(self, mode: Inference) -> int:
        """Estimate how many times prediction sends one row through each layer."""
        return 1

    def estimate_row_size(self, mode: Inference) -> int:
        """Estimate the peak number of values that prediction holds for one row."""
        widest = max(layer.output_size for layer in self.layers)
        return widest + self.output_size * len(self.layers)


class Readout(nn.Module):
    """A linear classifier that starts at zero, and computes in float32 at least."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(classes, inputs))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        dtype = torch.promote_types(features.dtype, self.weight.dtype)
        return F.linear(features.to(dtype), self.weight.to(dtype), self.bias.to(dtype))


class ReadoutNetwork(Network):
    """Dense layers and a readout of the `readout_layers`, which sends them no gradient."""

    modes: tuple[Inference, ...] = ("readout",)
    layers: Sequence[Dense]

    def __init__(
        self,
        layers: Iterable[Dense],
        classes: int,
        readout_layers: LayerChoice = "all",
        voters: LayerChoice = "all",
    ) -> None:
        super().__init__(layers, classes, voters)
        self.readout_layers = select_layers(readout_layers, len(self.layers))
        feature_count = sum(self.layers[index].width for index in self.readout_layers)
        self.readout = Readout(feature_count, classes)

    def apply_readout(self, activations: Sequence[Tensor]) -> Tensor:
        """Return logits (rows, classes), given each layer's output for rows without a label."""
        features = [unit_rms(activations[index].detach()) for index in self.readout_layers]
        return self.readout(torch.cat(features, 1))

    def compute_readout_scores(self, inputs: Tensor) -> Tensor:
        return self.apply_readout(self.activities(self.embed(inputs)))


class EveryLayerNetwork(Network):
    """Layers that each score every label in a single pass, such as `LabelDense`."""

    modes = ("goodness",)

    def score_layer(self, index: int, inputs: Any) -> tuple[Tensor, Tensor]:
        # The state is the pre-activations, since a row that exits here needs no activations.
        preactivations = self.layers[index].project(inputs)
        return self.layers[index].compute_scores(preactivations), preactivations

    def compute_next_inputs(self, index: int, state: Tensor) -> Tensor:
        inputs = self.layers[index].activate(state).detach()
        may_be_saved = torch.is_grad_enabled()  # For the backward pass of this layer's scores.
        is_shared = may_be_saved and self.layers[index + 1].may_modify_inputs
        return inputs.clone() if is_shared else inputs

    def compute_voted_scores(self, inputs: Tensor, voters: LayerChoice | None) -> Tensor:
        """Skip the scores of layers that do not vote, and all layers after the last voter."""
        indices = self.get_voting_layers(voters)
        votes = []
        for index in range(indices[-1] + 1):
            preactivations = self.layers[index].project(inputs)
            if index in indices:
                votes.append(self.layers[index].compute_scores(preactivations))
            if index < indices[-1]:
                inputs = self.compute_next_inputs(index, preactivations)
        return sum(votes[1:], votes[0])


class BackpropNetwork(Network):
    """Layers and an output layer, with gradients through all of them.

    Args:
        layers: The layers, in order.
        classes: The number of scores for each row.
        head: Maps the last layer's output to logits. The default is linear in its summary.
    """

    modes = ("readout",)

    def __init__(
        self, layers: Iterable[Layer], classes: int, head: nn.Module | None = None
    ) -> None:
        super().__init__(layers, classes)
        self.reads_summary = head is None
        self.readout = Readout(self.layers[-1].summary_size, classes) if head is None else head

    def apply_readout(self, outputs: Tensor) -> Tensor:
        """Return logits (rows, classes), given the last layer's `outputs`."""
        return self.readout(self.layers[-1].summarise(outputs) if self.reads_summary else outputs)

    def compute_readout_scores(self, inputs: Tensor) -> Tensor:
        for layer in self.layers:
            inputs = layer(inputs)
        return self.apply_readout(inputs)

    def compute_training_scores(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits and targets for the loss. A network may score only some of the labels."""
        return self.compute_readout_scores(inputs), targets
