"""The real and the random rows on which an export is verified."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.cache import get_cache_directory
from fwdfwd.data.dataset import Split
from fwdfwd.data.preprocessing.table_encoder import TableEncoder
from fwdfwd.data.readers.downloads import DOWNLOADS
from fwdfwd.data.readers.sources import Source
from fwdfwd.data.rows import Frame, is_sparse_matrix
from fwdfwd.errors import DataError
from fwdfwd.model.model import Model
from fwdfwd.runs.run import Run

log = logging.getLogger(__name__)

MAX_ROWS = 512
MAX_VALUES = 1 << 20
BATCH_ROWS = 32


def find_real_rows(owner: Any, data: Source) -> Split | None:
    """Return the rows of `data`, or else any training rows that need no download."""
    if not isinstance(owner, Run):
        return owner._session.sample_rows if data is None else owner._read_rows(data)
    if data is not None:
        return owner.read_rows(data)[0]
    source = owner.manifest.data
    if source is None or (source in DOWNLOADS and not (get_cache_directory() / source).exists()):
        return None
    try:
        rows = owner.read_rows(source, split="train")[0]
        owner.model.check_format(rows)
    except (DataError, OSError) as error:
        log.info("Verifying on random rows only; --data names real ones. %s", error)
        return None
    return rows


def _get_input_shape(model: Model) -> tuple[int, ...]:
    return (
        (model.encoder.numeric_count,) if isinstance(model.encoder, TableEncoder) else model.shape
    )


def _get_row_count(model: Model) -> int:
    return max(BATCH_ROWS, min(MAX_ROWS, MAX_VALUES // model.features.size))


def sample_rows(model: Model, split: Split) -> Tensor:
    """Return evenly spaced rows of `split` in float64, shaped as the ONNX input."""
    model.check_format(split)
    indices = np.linspace(0, len(split) - 1, min(len(split), _get_row_count(model)), dtype=int)
    rows = split.x[indices]
    if isinstance(rows, Frame):
        rows = rows.numbers
    elif is_sparse_matrix(rows):
        rows = rows.toarray()
    return torch.tensor(rows, dtype=torch.float64).reshape(-1, *_get_input_shape(model))


def generate_random_rows(model: Model) -> Tensor:
    """Return random float64 rows on the training scale, with missing values if the model allows."""
    features: Any = model.features
    shape = _get_input_shape(model)
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(_get_row_count(model), features.size, generator=generator).double()
    centre = features.mean.double() + features.remainder
    rows = centre + (uniform - 0.3) * features.scale.nan_to_num(posinf=1)
    rows = (rows.sign() * rows.abs() ** (1 / features.gamma))[:, : int(np.prod(shape))]
    if model.encoder:
        rows[::8, 0] = torch.nan
    return rows.reshape(-1, *shape)
