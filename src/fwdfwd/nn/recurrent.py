"""Hinton's recurrent network: each layer's input is the layer below and the layer above."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.kernels.products import apply_linear
from fwdfwd.nn.goodness import unit_rms
from fwdfwd.nn.layers import Dense
from fwdfwd.nn.networks import Inference, LayerChoice, ReadoutNetwork


class RecurrentDense(Dense):
    """A dense layer that also takes `above` top-down inputs, through the matrix `feedback`."""

    feedback_bfloat16: Tensor | None

    def __init__(self, inputs: int, width: int, above: int, **options: Any) -> None:
        super().__init__(inputs, width, **options)
        feedback = torch.randn(above, width, generator=options.get("generator"))
        self.feedback = nn.Parameter(feedback.div_(math.sqrt(above)))
        self.register_buffer("feedback_bfloat16", None, persistent=False)

    def get_hidden_weights(self) -> list[Tensor]:
        return [self.weight, self.feedback]

    def project_feedback(self, above: Tensor) -> Tensor:
        """Return the top-down term of the pre-activations, (rows, width)."""
        return apply_linear(unit_rms(above), self.feedback, self.feedback_bfloat16)


class RecurrentNetwork(ReadoutNetwork):
    """The input is clamped below the first layer, and a one-hot label above the last.

    After a bottom-up pass, which the readout takes, all layers update together at each time step:

        h ← damping · h + (1 − damping) · activate(project(below) + project_feedback(above))

    The label descends one layer in each step, and affects the first layer for `time_steps` steps.
    A layer's score is the goodness of its new activations, averaged over the steps that it affects.
    """

    modes = ("goodness", "readout")
    supports_early_exit = False
    layers: Sequence[RecurrentDense]

    def __init__(
        self,
        layers: Iterable[RecurrentDense],
        classes: int,
        time_steps: int = 2,
        damping: float = 0.3,
        readout_layers: LayerChoice = "all",
        voters: LayerChoice = "all",
    ) -> None:
        super().__init__(layers, classes, readout_layers, voters)
        self.time_steps = time_steps
        self.damping = damping

    def unroll(
        self, inputs: Tensor, labels: Tensor, initial_states: Sequence[Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """Run the time steps. States are detached, so no gradient crosses layers or steps.

        Args:
            inputs: Shape (rows, features).
            labels: The candidate labels of each row, (candidates, rows).
            initial_states: The result of `activities(inputs)`.

        Yields:
            For each step, and each layer that the label has reached, the layer's index and its new
            activations, (candidates, rows, width).
        """
        layers = self.layers
        last = len(layers) - 1
        # The clamped inputs give the same products at every step. Until the label reaches a layer,
        # its state is the same for every candidate, and is computed once.
        input_term = layers[0].project(inputs)
        one_hot = torch.eye(self.output_size, dtype=inputs.dtype, device=inputs.device)
        label_terms = layers[last].project_feedback(one_hot)
        label_term = F.one_hot(labels, self.output_size).to(inputs.dtype) @ label_terms
        states = [state.detach()[None] for state in initial_states]
        for step in range(last + self.time_steps):
            updates = []
            for index, layer in enumerate(layers):
                bottom_up = _map_rows(layer.project, states[index - 1]) if index else input_term
                top_down = label_term
                if index < last:
                    top_down = _map_rows(layer.project_feedback, states[index + 1])
                updates.append(layer.activate(bottom_up + top_down))
                if step >= last - index:
                    yield index, updates[-1]
            pairs = zip(updates, states, strict=True)
            states = [update.detach().lerp(state, self.damping) for update, state in pairs]

    def compute_layer_scores(self, inputs: Tensor) -> Tensor:
        classes = torch.arange(self.output_size, device=inputs.device)
        labels = classes[:, None].expand(-1, inputs.shape[0])
        goodness: list[list[Tensor]] = [[] for _ in self.layers]
        for index, activations in self.unroll(inputs, labels, self.activities(inputs)):
            goodness[index].append(self.layers[index].compute_goodness(activations))
        return torch.stack([torch.stack(by_step).mean(0).T for by_step in goodness])

    def count_passes(self, mode: Inference) -> int:
        return self.output_size * self.time_steps if mode == "goodness" else 1

    def estimate_row_size(self, mode: Inference) -> int:
        candidate_count = self.output_size if mode == "goodness" else 1
        return candidate_count * sum(layer.width for layer in self.layers)


def _map_rows(function: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
    """Apply a function of (rows, width) to a `state` of shape (candidates, rows, width)."""
    return function(state.flatten(0, 1)).unflatten(0, (state.shape[0], -1))
