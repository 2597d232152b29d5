"""A trained language model: its loss on a text, and its calibration."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fwdfwd.data.corpus import sample_corpus
from fwdfwd.data.dataset import Array
from fwdfwd.data.preprocessing.features import Unscaled
from fwdfwd.data.preprocessing.tokenizers import UNKNOWN_TOKEN, Tokenizer
from fwdfwd.errors import DataError, SettingsError
from fwdfwd.model.calibration import Calibration
from fwdfwd.model.model import CHUNK_VALUES, Model
from fwdfwd.nn.networks import LayerChoice, Network
from fwdfwd.tasks.language_modelling import LanguageModelling

MAX_CHUNK_TOKENS = 2048  # The activations then stay in a CPU's cache.
MAX_CALIBRATION_SCORES = 1 << 24
CALIBRATION_SCALES = torch.linspace(0.5, 1.2, 29)


@dataclass(frozen=True)
class TextEvaluation:
    """A language model's cross-entropy, on windows of `context_length` that do not overlap.

    Attributes:
        loss: In nats per token.
        bits_per_byte: Of the text's UTF-8. A character outside the vocabulary costs the unknown
            token's loss and 8 bits for each of its bytes.
        layer_losses: The loss of each block's own scores. It is empty for backprop.
        tokens: The number of predictions, which is every token but the first.
        unknown_tokens: The number of characters outside the vocabulary.
        context_length: The length of a window.
    """

    loss: float
    bits_per_byte: float
    layer_losses: list[float]
    tokens: int
    unknown_tokens: int
    context_length: int


class LanguageModel(Model):
    """Maps tokens (rows, positions) to scores of the next, (rows, positions, vocabulary_size)."""

    encoder: Tokenizer

    def __init__(
        self, network: Network, calibration: Calibration, encoder: Tokenizer, context_length: int
    ) -> None:
        task = LanguageModelling(encoder.size)
        super().__init__(Unscaled(encoder.output_size), network, task, calibration, encoder)
        self.context_length = context_length

    def encode_corpus(self, corpus: Array, name: str = "The text") -> Array:
        """Return the tokens of `corpus`, or raise a `DataError` if none can be predicted."""
        tokens = self.encoder.encode_corpus(corpus)
        if len(tokens) < 2:
            raise DataError(f"{name} is one token long, and a loss needs two or more.")
        return tokens

    @torch.no_grad()
    def evaluate_text(
        self, corpus: Array, voters: LayerChoice | None = None, context_length: int | None = None
    ) -> TextEvaluation:
        """Measure the loss on `corpus`. The defaults are the model's own voters and windows."""
        length = self.context_length if context_length is None else context_length
        if not (isinstance(length, int) and 1 <= length <= self.context_length):
            raise SettingsError(
                f"context_length must be from 1 to the run's {self.context_length}, got {length!r}."
            )
        tokens = self.encode_corpus(corpus)
        scale = self.calibration.scales[self.network.select_mode(None, voters)]
        token_sizes = np.array([len(token) for token in self.encoder.token_bytes])
        totals = torch.zeros((), dtype=torch.float64)
        known_bytes = unknown_count = 0
        for scores, targets in self._iterate_scores(tokens, length, voters):
            losses = [F.cross_entropy(scale * s, targets, reduction="sum") for s in scores]
            totals = totals + torch.stack(losses).cpu()
            indices = targets.cpu().numpy()
            known_bytes += int(token_sizes[indices].sum())
            unknown_count += int((indices == UNKNOWN_TOKEN).sum())
        byte_count = len(corpus) - int(token_sizes[tokens[0]])
        loss, *layer_losses = (totals / (len(tokens) - 1)).tolist()
        bits = float(totals[0]) / math.log(2) + 8 * (byte_count - known_bytes)
        return TextEvaluation(
            loss=loss,
            bits_per_byte=bits / byte_count,
            layer_losses=layer_losses,
            tokens=len(tokens) - 1,
            unknown_tokens=unknown_count,
            context_length=length,
        )

    @torch.no_grad()
    def calibrate(self, corpus: Array) -> None:
        """Set the scale of the logits to that with the lowest loss on held-out text."""
        max_bytes = max(1 << 12, MAX_CALIBRATION_SCORES // self.encoder.size // 8)
        tokens = self.encoder.encode_corpus(sample_corpus(corpus, max_bytes))
        totals = torch.zeros(len(CALIBRATION_SCALES))
        for (scores, *_), targets in self._iterate_scores(tokens, self.context_length, None):
            losses = [
                F.cross_entropy(scale * scores, targets, reduction="sum")
                for scale in CALIBRATION_SCALES.tolist()
            ]
            totals += torch.stack(losses).cpu()
        scale = round(float(CALIBRATION_SCALES[totals.argmin()]), 3)
        self.calibration = Calibration({self.network.inference: scale})

    def _iterate_scores(
        self, tokens: Array, length: int, voters: LayerChoice | None
    ) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Yield the network's and then each layer's scores (tokens, outputs), and the targets."""
        network = self.network
        for inputs, targets in self._iterate_windows(tokens, length):
            if network.inference == "readout":
                scores = [network.compute_readout_scores(inputs)]
            else:
                layer_scores = network.compute_layer_scores(inputs)
                voter_count = len(network.get_voting_layers(voters))
                scores = [network.sum_votes(layer_scores, voters) / voter_count, *layer_scores]
            yield [values.flatten(0, 1) for values in scores], targets.flatten()

    def _iterate_windows(self, tokens: Array, length: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield inputs and targets, (rows, `length`). Only the last window may be shorter."""
        scores_per_token = self.encoder.size * len(self.network.layers)
        step = length * max(1, min(MAX_CHUNK_TOKENS, CHUNK_VALUES // scores_per_token) // length)
        for start in range(0, len(tokens) - 1, step):
            chunk = torch.from_numpy(tokens[start : start + step + 1].astype(np.int64))
            pairs = torch.stack([chunk[:-1], chunk[1:]]).to(self.device)
            full, partial = pairs.tensor_split([pairs.shape[1] // length * length], 1)
            for windows in full.unflatten(1, (-1, length)), partial[:, None]:
                if windows.numel():
                    yield windows[0], windows[1]
