"""Scaling and dimensionality reduction of raw rows, fitted on the training rows alone."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.data.preprocessing.ramps import Ramps
from fwdfwd.data.selections import Selection
from fwdfwd.errors import DataError
from fwdfwd.kernels.products import apply_linear
from fwdfwd.kernels.sparse_rows import Rows, SparseRows

Scaling = Literal["range", "centre", "standardise", "robust", "channels", "pixels", "none"]

STANDARDISING = "standardise", "robust", "channels"
CHUNK_VALUES = 1 << 18
# Limits on the sample that principal components and quantiles are fitted on.
SAMPLE_ROWS = 6000
SAMPLE_VALUES = 1 << 25
ROBUST_LINEAR_RANGE = 3  # Robust scaling becomes logarithmic at about this many deviations.
MAX_SPREAD_RATIO = 4  # Of a robust spread to the narrowest nonzero estimate of it.


class Features(nn.Module):
    """Flattens rows, applies `gamma`, scales, selects columns, and projects or adds ramps.

    Args:
        shape: The shape of a raw row.
        scaling: One of
            range        divide by the largest magnitude, so that pixels lie in [0, 1]
            centre       subtract the mean row, and scale each row to unit RMS
            standardise  give each column mean 0 and variance 1; rows keep their magnitude
            robust       the same by the median and quantiles, with compressed tails
            channels     standardise each channel of rows (steps, channels), over all steps
            pixels       `range` for 8-bit values, and `none` for any others
            none         leave all values unchanged
        gamma: Each value x becomes sign(x)·|x|^gamma.
        components: The number of principal components to project on, or 0 for no projection.
        select: The number of columns to keep, by how well they separate the classes, or 0 for all.
        prescaled_count: For a table, the number of last columns that are not scaled. Its missing
            values, which are NaN, become the centre. None for other data.
        bins: The number of `Ramps` to add for each of the first columns.
    """

    mean: Tensor
    remainder: Tensor  # The rounding error of `mean` in float32.
    scale: Tensor
    chosen: Tensor | None  # The indices of the selected columns.
    basis: Tensor | None  # The principal components, (selected columns, output_size).

    def __init__(
        self,
        shape: tuple[int, ...],
        scaling: Scaling,
        gamma: float = 1.0,
        components: int = 0,
        select: int = 0,
        prescaled_count: int | None = None,
        bins: Sequence[int] = (),
    ) -> None:
        super().__init__()
        size = math.prod(shape)
        selected_count = min(select or size, size)
        self.shape = shape
        self.scaling = scaling
        self.gamma = gamma
        self.prescaled_count = prescaled_count
        self.size = size
        self.output_size = min(components or selected_count, selected_count)
        has_basis = self.output_size < selected_count
        basis = torch.zeros(selected_count, self.output_size) if has_basis else None
        selected_indices = torch.arange(selected_count) if selected_count < size else None
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("remainder", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("chosen", selected_indices)
        self.register_buffer("basis", basis)
        self.ramps = Ramps(bins) if any(bins) else None
        self.output_size += sum(bins)

    def forward(self, raw: Rows, dtype: torch.dtype = torch.float32) -> Tensor:
        """Map `raw` (rows, *shape) to (rows, output_size), in at least the precision of `dtype`."""
        x = self._scale_and_select(raw).to(torch.promote_types(dtype, self.mean.dtype))
        if self.basis is not None:
            x = apply_linear(x, self.basis)
        if self.ramps:
            x = self.ramps(x)
        return F.normalize(x) * self.output_size**0.5 if self.scaling == "centre" else x

    def fit(self, raw: Tensor | Selection, labels: Tensor, generator: torch.Generator) -> None:
        """Compute the statistics. This module must be on the CPU.

        Args:
            raw: The training rows on the CPU, of shape (rows, *shape).
            labels: Class indices of shape (rows,), which only column selection uses.
            generator: Draws the sample for quantiles and principal components.
        """
        chunks = torch.arange(len(raw)).split(max(1, CHUNK_VALUES // self.size))
        sample_size = min(SAMPLE_ROWS, SAMPLE_VALUES // self.size)
        if self.basis is not None:
            sample_size = max(sample_size, self.output_size)
        sample_indices = torch.randperm(len(raw), generator=generator)[:sample_size]
        is_8_bit = getattr(raw[sample_indices[:1]], "dtype", None) == torch.uint8
        if self.scaling in ("range", "centre") or (self.scaling == "pixels" and is_8_bit):
            peak = max(self._compute_max_magnitude(raw[indices]) for indices in chunks)
            self.scale.fill_(peak or 1.0)
        elif self.scaling in STANDARDISING:
            self._fit_column_statistics(raw, chunks, sample_indices)
        if self.scaling == "centre":
            total = sum(self._scale_rows(raw[indices]).sum(0).double() for indices in chunks)
            self.mean.copy_(total / len(raw) * self.scale)
        if self.prescaled_count:
            prescaled = slice(-self.prescaled_count, None)
            self.mean[prescaled] = 0
            self.remainder[prescaled] = 0
            self.scale[prescaled] = 1
        if self.chosen is not None:
            scores = self._compute_between_class_variance(raw, labels, chunks)
            self.chosen.copy_(scores.topk(len(self.chosen)).indices.sort().values)
        if self.basis is not None:
            sample = self._scale_and_select(raw[sample_indices])
            basis = _compute_principal_components(sample, self.output_size, generator)
            self.basis[:, : basis.shape[1]] = basis
        if self.ramps:
            self.ramps.fit(self._scale_and_select(raw[sample_indices]))

    def check_row_shape(self, shape: tuple[int, ...], name: str = "The data") -> None:
        """Require the training row `shape`, flattened or not. Axes of size 1 are ignored."""
        actual = [size for size in shape if size > 1]
        expected = [size for size in self.shape if size > 1]
        if actual not in (expected, [math.prod(expected)]):
            advice = " The first axis must count the rows: for a single one, pass x[None]."
            if len(shape) >= len(self.shape) > 1:
                advice = " Reorder its axes." if sorted(actual) == sorted(expected) else ""
            raise DataError(
                f"{name} has rows of shape {shape}, but the model takes {self.shape}.{advice}"
            )

    def _fit_column_statistics(
        self, raw: Tensor | Selection, chunks: Sequence[Tensor], sample_indices: Tensor
    ) -> None:
        # One pass. Subtracting an estimate of the mean avoids cancellation in the variance.
        offset = self._apply_gamma(raw[chunks[0]]).double().nanmean(0).nan_to_num()
        counts, sums, squared_sums = torch.zeros(3, self.size, dtype=torch.float64)
        for indices in chunks:
            x = self._apply_gamma(raw[indices]) - offset
            counts += len(x) if self.prescaled_count is None else (x == x).sum(0)
            sums += x.nan_to_num_().sum(0)
            squared_sums += x.square_().sum(0)
        counts.clamp_min_(1)
        centre = offset + sums / counts
        spread = (squared_sums / counts - (sums / counts).square()).clamp_min(0).sqrt()
        if self.scaling == "robust":
            sample = self._apply_gamma(raw[sample_indices])
            centre, spread = _compute_robust_statistics(sample, centre, spread)
        elif self.scaling == "channels":
            centre, spread = _pool_over_steps(centre, spread, math.prod(self.shape[1:]))
        self.mean.copy_(centre)
        self.remainder.copy_(centre - self.mean)
        # Training cannot learn the effect of a constant column, so an infinite scale zeroes it.
        self.scale.copy_(spread.where(spread.float() > 1e-13 * centre.abs(), torch.inf))

    def _compute_between_class_variance(
        self, raw: Tensor | Selection, labels: Tensor, chunks: Sequence[Tensor]
    ) -> Tensor:
        """Return the fraction of each column's variance that the class means explain."""
        class_counts = labels.bincount().clamp_min(1)[:, None]
        class_sums = torch.zeros(len(class_counts), self.size)
        squared_sums = torch.zeros(self.size)
        for indices in chunks:
            x = self._scale_rows(raw[indices])
            class_sums.index_add_(0, labels[indices], x)
            squared_sums += x.square_().sum(0)
        correction = class_sums.sum(0).square() / len(raw)
        explained = class_sums.square_().div_(class_counts).sum(0) - correction
        return (explained / (squared_sums - correction)).nan_to_num(0, 0, 0)

    def _scale_and_select(self, raw: Rows) -> Tensor:
        x = self._scale_rows(raw)
        return x if self.chosen is None else x.index_select(1, self.chosen)

    def _apply_gamma(self, raw: Rows) -> Tensor:
        """Return flat floating-point rows. They may share memory with `raw` if gamma is 1."""
        x = raw.to_dense(self.size) if isinstance(raw, SparseRows) else raw.flatten(1)
        is_unsigned = x.dtype == torch.uint8
        x = x.to(torch.promote_types(x.dtype, self.mean.dtype))
        if self.gamma == 1:
            return x
        if is_unsigned:
            return _pow_in_place(x, self.gamma)
        return _pow_in_place(x.abs(), self.gamma).mul_(x.sign())

    def _scale_rows(self, raw: Rows) -> Tensor:
        x = self._apply_gamma(raw)
        is_copy = self.gamma != 1
        x = (x.sub_(self.mean) if is_copy else x - self.mean).to(self.mean.dtype)
        if self.scaling in STANDARDISING:
            x = x.sub_(self.remainder)
        x = x.div_(self.scale)
        if self.prescaled_count is not None:
            x = x.nan_to_num_()
        if self.scaling == "robust":
            magnitudes = x.abs().div_(ROBUST_LINEAR_RANGE).log1p_()
            return magnitudes.mul_(x.sign_()).mul_(ROBUST_LINEAR_RANGE)
        return x

    def _compute_max_magnitude(self, raw: Rows) -> float:
        values = raw.values if isinstance(raw, SparseRows) else raw
        if not values.numel():
            return 0
        if self.prescaled_count is not None:
            values = values.nan_to_num()
        return max(float(values.max()), -float(values.min())) ** self.gamma


class Unscaled(nn.Module):
    """Replaces `Features` for the inputs of an embedding, which their encoder has scaled."""

    size = 0

    def __init__(self, output_size: int) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, raw: Rows, dtype: torch.dtype = torch.float32) -> Rows:
        """Return `raw` unchanged."""
        return raw

    def fit(self, raw: object, labels: Tensor, generator: torch.Generator) -> None:
        """Do nothing, since there are no statistics."""


def _pow_in_place(x: Tensor, exponent: float) -> Tensor:
    """PyTorch's `sqrt` goes through MKL, and takes five times as long as `rsqrt` on AMD CPUs."""
    return x.rsqrt_().reciprocal_() if exponent == 0.5 else x.pow_(exponent)


def _pool_over_steps(mean: Tensor, std: Tensor, channel_count: int) -> tuple[Tensor, Tensor]:
    """Replace the statistics of each (step, channel) by those of its channel."""
    means = mean.view(-1, channel_count)
    variances = std.view(-1, channel_count).square().mean(0) + means.var(0, correction=0)
    return means.mean(0).repeat(len(means)), variances.sqrt().repeat(len(means))


def _compute_robust_statistics(sample: Tensor, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's median, and a spread that equals `std` for a normal distribution.

    Outer quantiles widen the spread for a long tail, but only to `MAX_SPREAD_RATIO` times the
    narrowest estimate, or a sentinel such as −999 would set the scale. `mean` and `std` are the
    fallbacks for a column whose `sample` is missing or nearly constant.
    """
    sorted_columns = torch.from_numpy(np.sort(sample.numpy().T, 1))  # NaN goes last.
    last_indices = (sorted_columns == sorted_columns).sum(1, keepdim=True) - 1
    levels = torch.tensor([0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99])
    indices = (last_indices * levels).round().long().clamp_min(0)
    p1, p10, p25, median, p75, p90, p99 = sorted_columns.gather(1, indices).double().T
    central_spread = (p90 - p10) / 2.56
    tail_spread = (p99 - p1) / 10
    estimates = torch.stack([(median - p25) / 0.674, (p75 - median) / 0.674, central_spread])
    narrowest = estimates.where(estimates > 0, torch.inf).amin(0)
    spread = torch.maximum(central_spread, tail_spread).minimum(MAX_SPREAD_RATIO * narrowest)
    return median.where(median == median, mean), spread.where(spread > 0, std)


def _compute_principal_components(x: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return (columns, count) for `x` (rows, columns) by subspace iteration, linear in columns.

    `torch.svd_lowrank` does the same, but draws from the global generator.
    """
    basis = x.T @ torch.randn(len(x), min(count + 16, *x.shape), generator=generator)
    basis = torch.linalg.qr(x.T @ (x @ torch.linalg.qr(basis).Q)).Q
    projected = x @ basis
    return basis @ torch.linalg.eigh(projected.T @ projected).eigenvectors.flip(1)[:, :count]
