"""A trained model: raw rows in, predictions out."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fwdfwd.core.device import has_fast_int8, retain_freed_memory
from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.preprocessing.encoder import Encoder
from fwdfwd.data.preprocessing.features import Features, Unscaled
from fwdfwd.data.rows import move_rows
from fwdfwd.errors import DataError, SettingsError
from fwdfwd.kernels.int8 import QuantisedMatrix
from fwdfwd.kernels.sparse_rows import Rows
from fwdfwd.model.calibration import Calibration
from fwdfwd.model.early_exit import MIN_EXIT_ROWS, compute_early_exit_logits
from fwdfwd.nn.conv import Conv
from fwdfwd.nn.layers import Dense
from fwdfwd.nn.networks import Inference, LayerChoice, Network
from fwdfwd.tasks.base import Task

CHUNK_ROWS = 1024
CHUNK_VALUES = 1 << 22


class Chunking(NamedTuple):
    """How rows are divided into chunks: the `mode` determines the memory for each row."""

    mode: Inference
    dtype: torch.dtype = torch.float32
    max_rows: int = CHUNK_ROWS


class Model(nn.Module):
    """Applies an optional encoder, the features, the network and the task, in that order.

    It predicts in float32, whatever it was trained in. Probabilities and `transform` use `dtype`.
    """

    def __init__(
        self,
        features: Features | Unscaled,
        network: Network,
        task: Task,
        calibration: Calibration,
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.features = features
        self.network = network
        self.task = task
        self.calibration = calibration
        self.dtype = torch.float32
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a raw row, or the encoder's. With the settings, it fixes every size."""
        return (self.encoder or self.features).shape  # type: ignore[return-value]

    def forward(
        self, raw: Rows, inference: Inference | None = None, voters: LayerChoice | None = None
    ) -> Tensor:
        """Return scores (rows, classes) for a batch of raw rows, or of rows from the encoder."""
        return self.network(self.features(raw), inference, voters)

    def compute_logits(
        self, inputs: Rows, inference: Inference | None = None, voters: LayerChoice | None = None
    ) -> Tensor:
        """Return calibrated scores (rows, classes), given the result of `features`."""
        mode = self.network.select_mode(inference, voters)
        # Goodness is averaged, so that one scale suits any voters.
        voter_count = len(self.network.get_voting_layers(voters)) if mode == "goodness" else 1
        return self.network(inputs, mode, voters) * (self.calibration.scales[mode] / voter_count)

    def quantise(self) -> None:
        """Predict with int8 products in the dense layers after the first.

        In the first layer, a few large weights, such as a label's, would set the scales.
        """
        layers = [
            layer
            for layer in self.network.layers[1:]
            if isinstance(layer, Dense) and not isinstance(layer, Conv)
        ]
        if not layers:
            raise SettingsError("int8 is for the dense layers after the first. This run has none.")
        if self.device.type != "cpu":
            raise SettingsError("int8 is for the CPU. Use --device cpu.")
        if not has_fast_int8(self.device):
            warnings.warn("This CPU lacks AVX-512 VNNI, so int8 may be very slow.", stacklevel=3)
        for layer in layers:
            layer.weight_int8 = QuantisedMatrix.from_matrix(layer.weight.detach(), 0)

    def encode_rows(self, split: Split, rows: slice = slice(None)) -> Rows:
        """Return `rows` of `split` as `forward` takes them."""
        if self.encoder:
            return move_rows(self.encoder(split.x[rows]), self.device)
        return split.to_tensor(self.device, rows)

    def check_format(self, split: Split, name: str = "The data") -> None:
        """Raise a `DataError` that mentions `name` if `split` has another kind or shape."""
        if self.encoder:
            self.encoder.check_split(split, name)
        elif isinstance(self.features, Features):
            split.require_form("numbers", name)
            self.features.check_row_shape(split.x.shape[1:], name)

    def iterate_chunks(self, split: Split, chunking: Chunking) -> Iterator[Rows]:
        """Yield the features of a few rows at a time, so that memory stays bounded."""
        self.check_format(split)
        retain_freed_memory()
        row_size = self.features.size + self.network.estimate_row_size(chunking.mode)
        row_count = max(1, min(chunking.max_rows, CHUNK_VALUES // row_size))
        for start in range(0, len(split), row_count):
            rows = self.encode_rows(split, slice(start, start + row_count))
            yield self.features(rows, chunking.dtype)

    @torch.no_grad()
    def map_chunks(
        self,
        function: Callable[[Any], Tensor],
        split: Split,
        chunking: Chunking,
        reduce: Callable[[Array], Array] = np.asarray,
    ) -> Array:
        """Apply `function` and then `reduce` to each chunk's features, and concatenate."""
        output = None
        start = 0
        for inputs in self.iterate_chunks(split, chunking):
            values = function(inputs).cpu().numpy()
            if not np.isfinite(values).all():
                raise DataError(
                    "Some inputs are so far from the training range that scores overflow."
                )
            values = reduce(values)
            if output is None:
                output = np.empty((len(split), *values.shape[1:]), values.dtype)
            output[start : start + len(values)] = values
            start += len(values)
        assert output is not None
        return output

    def compute_scores(
        self, split: Split, inference: Inference | None = None, voters: LayerChoice | None = None
    ) -> Array:
        """Return uncalibrated scores, (rows, classes)."""
        _, chunking = self.make_scorer(inference, voters)
        return self.map_chunks(lambda x: self.network(x, chunking.mode, voters), split, chunking)

    def compute_probabilities(self, split: Split, **options: Any) -> Array:
        """Return float64 probabilities, (rows, classes), with the `options` of `make_scorer`."""
        scorer, chunking = self.make_scorer(**options)
        chunking = chunking._replace(dtype=self.dtype)
        return self.map_chunks(lambda x: scorer(x).cpu().double().softmax(1), split, chunking)

    def predict(self, split: Split, **options: Any) -> Array:
        """Return each row's prediction, in the type of the training labels."""
        return self.task.decode_predictions(self.predict_indices(split, **options))

    def predict_indices(self, split: Split, **options: Any) -> Array:
        """Return the index of each row's highest score."""
        scorer, chunking = self.make_scorer(**options)
        return self.map_chunks(scorer, split, chunking, lambda scores: scores.argmax(1))

    def transform(self, split: Split) -> Array:
        """Return the network's features, (rows, features)."""
        chunking = Chunking("readout", self.dtype)
        return self.map_chunks(self.network.extract_features, split, chunking)

    def make_scorer(
        self,
        inference: Inference | None = None,
        voters: LayerChoice | None = None,
        early_exit: bool = False,
    ) -> tuple[Callable[[Rows], Tensor], Chunking]:
        """Validate a request. Return its function from features to logits, and its chunking."""
        self.task.require_targets()
        mode = self.network.select_mode(inference, voters)
        if not early_exit:
            return lambda x: self.compute_logits(x, mode, voters), Chunking(mode)
        if not self.network.supports_early_exit:
            raise SettingsError("This network's layers run together, so none can exit early.")
        if mode != "goodness" or voters is not None:
            raise SettingsError(
                "Early exit needs inference by goodness, with the run's own voting layers. This "
                f"network classifies by {' or '.join(self.network.modes)}."
            )
        exits = self.calibration.exits
        if exits is None:
            raise SettingsError(
                f"Early exit needs a finished run with {MIN_EXIT_ROWS} validation rows or "
                "more, to set its margins on. Train with a larger `validation`, or on more rows."
            )
        scale = self.calibration.scales[mode]
        # Few rows reach the later layers, and a small product is slow.
        chunking = Chunking(mode, max_rows=2 * CHUNK_ROWS)
        return lambda x: compute_early_exit_logits(self.network, x, exits, scale), chunking
