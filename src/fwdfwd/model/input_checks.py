"""Checks that new inputs resemble the training inputs. They never change a prediction."""

import warnings

import numpy as np

from fwdfwd.data.arrays import measure_scale
from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.preprocessing.table_encoder import TableEncoder
from fwdfwd.data.rows import Frame
from fwdfwd.data.schema import Column, Schema, format_names
from fwdfwd.errors import DataError
from fwdfwd.model.model import Model

MIN_ROWS = 10  # Fewer rows can all be unusual by chance.
SAMPLE_ROWS = 300
COLUMN_SCALE_FACTOR = 10
ARRAY_SCALE_FACTOR = 100
PIXEL_SCALE_FACTOR = 8  # Applies when one side has only integers, and the other has fractions.
MIN_PIXELS = 16


def check_inputs(model: Model, schema: Schema, split: Split, name: str = "The data") -> None:
    """Raise a `DataError` if the model's answers for `split` would be meaningless.

    Args:
        model: The trained model.
        schema: The schema of its training data.
        split: The new rows.
        name: What messages call the rows.
    """
    model.check_format(split, name)
    if isinstance(split.x, Frame) and isinstance(model.encoder, TableEncoder):
        _check_complete_columns(split.x, name)
        sample = split.x[:: 1 + len(split) // SAMPLE_ROWS]
        if len(split) >= MIN_ROWS:
            for column, values in zip(sample.numeric_columns, sample.numbers.T, strict=True):
                _check_column_scale(column, values, name)
            _check_categories(model.encoder, sample, name)
    elif schema.text and split.row_numbers is not None and len(split) > 1:  # A table of texts.
        if not any(map(str.strip, split.x)):
            raise DataError(f"{name} has no value in column {format_names(schema.text)}.")
    elif schema.value_scale and (scale := measure_scale(split.x)):
        _check_array_scale(scale, schema.value_scale, split, name)


def _check_complete_columns(frame: Frame, name: str) -> None:
    row_count = frame.shape[0]
    for column, missing_count in zip(frame.columns, frame.count_missing(), strict=True):
        if column.is_complete and missing_count == row_count:
            message = f"{name} has no value in column {column.name!r}, which training always had."
            if row_count > 1:
                raise DataError(f"{message} Fill it, or train with the column in --ignore.")
            warnings.warn(message, stacklevel=5)


def _check_column_scale(column: Column, values: Array, name: str) -> None:
    magnitudes = np.sort(abs(values[abs(values) > 0]))
    if not column.magnitudes or len(magnitudes) < MIN_ROWS:
        return
    low, high = column.magnitudes
    margin = len(magnitudes) // 10
    is_too_large = magnitudes[margin] > COLUMN_SCALE_FACTOR * high
    is_too_small = COLUMN_SCALE_FACTOR * magnitudes[-1 - margin] < low
    if is_too_large or is_too_small:
        raise DataError(
            f"{name} has values near {np.median(magnitudes):.3g} in column {column.name!r}, but "
            f"training had {low:.3g} to {high:.3g}. Convert them to the training unit."
        )


def _check_categories(encoder: TableEncoder, frame: Frame, name: str) -> None:
    for column, part, cells in zip(frame.word_columns, encoder.words, frame.words.T, strict=True):
        present = cells[cells != ""]
        if column.kind == "category" and len(present) >= MIN_ROWS and not len(part(present).values):
            warnings.warn(
                f"{name} has no category in column {column.name!r} that the model knows, so the "
                f"column has no effect. Its first value is {present[0][:40]!r}.",
                stacklevel=5,
            )


def _check_array_scale(
    scale: tuple[float, bool], training_scale: tuple[float, bool], split: Split, name: str
) -> None:
    peak, is_integer = scale
    training_peak, was_integer = training_scale
    ratio = max(peak / training_peak, training_peak / peak)
    is_wide = np.prod(split.x.shape[1:]) >= MIN_PIXELS
    is_rescaled = is_wide and is_integer != was_integer and ratio >= PIXEL_SCALE_FACTOR
    is_comparable = split.kind == "images" or len(split) >= MIN_ROWS
    if is_comparable and (is_rescaled or ratio >= ARRAY_SCALE_FACTOR):
        raise DataError(
            f"{name} is on another scale than the training data: a typical row reaches "
            f"{peak:.3g}, against {training_peak:.3g} in training. Pass values in the same range."
        )
