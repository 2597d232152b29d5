"""Tensors in a safetensors file, with checksums, which the format itself lacks.

Tensors are streamed one at a time, so that no process of a pipelined run holds them all.
"""

import json
import math
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fwdfwd.core.outputs import write_atomically

LENGTH_PREFIX_BYTES = 8  # A safetensors file starts with the length of its JSON header.
DATA_ALIGNMENT_BYTES = 64
CRC_PLACEHOLDER = str(2**32)  # It has as many digits as the largest checksum.


class TensorLike(Protocol):
    """A tensor, or a proxy for one in another process."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def cpu(self) -> Tensor: ...
    def copy_(self, source: Tensor, /) -> object: ...


State = Mapping[str, TensorLike]


class StateMismatchError(ValueError):
    """A file lacks a requested tensor, or has it in another shape."""


def write_tensors(path: Path, state: State, metadata: Mapping[str, str]) -> None:
    """Write `state` and `metadata` atomically.

    The header contains the checksums, so it is written last, into space that is reserved for it.
    """
    names = sorted(state, key=lambda name: -state[name].dtype.itemsize)  # So that all are aligned.
    entries = {**metadata, **{f"crc32:{name}": CRC_PLACEHOLDER for name in names}}
    entries |= {f"fact-crc32:{key}": _compute_text_crc(value) for key, value in metadata.items()}
    header: dict[str, Any] = {"__metadata__": entries}
    offset = 0
    for name in names:
        tensor = state[name]
        byte_count = tensor.shape.numel() * tensor.dtype.itemsize
        header[name] = {
            "dtype": _get_dtype_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [offset, offset + byte_count],
        }
        offset += byte_count
    unaligned_offset = LENGTH_PREFIX_BYTES + len(json.dumps(header))
    data_offset = DATA_ALIGNMENT_BYTES * math.ceil(unaligned_offset / DATA_ALIGNMENT_BYTES)
    header_size = data_offset - LENGTH_PREFIX_BYTES
    with write_atomically(path) as file:
        file.seek(data_offset)
        for name in names:
            content = _view_bytes(state[name].cpu())
            file.write(content)
            entries[f"crc32:{name}"] = str(zlib.crc32(content))
        file.seek(0)
        file.write(header_size.to_bytes(LENGTH_PREFIX_BYTES, "little"))
        file.write(json.dumps(header).ljust(header_size).encode())


def read_tensors(path: Path, state: State) -> dict[str, str]:
    """Fill the tensors of `state` in place, and return the file's metadata.

    Raises:
        StateMismatchError: The file lacks a tensor of `state`, or has it in another shape.
        ValueError: The file is corrupt.
    """
    try:
        with safe_open(path, "pt", backend="pread") as file, torch.no_grad():
            metadata: dict[str, str] = file.metadata() or {}
            for key, value in metadata.items():
                if metadata.get(f"fact-crc32:{key}") not in (None, _compute_text_crc(value)):
                    raise ValueError(f"{key} fails its checksum")
            for name, tensor in state.items():
                if f"crc32:{name}" not in metadata:
                    raise StateMismatchError(f"it has no tensor {name}")
                stored = file.get_tensor(name)
                if str(zlib.crc32(_view_bytes(stored))) != metadata[f"crc32:{name}"]:
                    raise ValueError(f"{name} fails its checksum")
                if stored.shape != tensor.shape:
                    raise StateMismatchError(
                        f"{name} has shape {tuple(stored.shape)}, expected {tuple(tensor.shape)}"
                    )
                tensor.copy_(stored)
    except SafetensorError as error:
        raise ValueError(str(error)) from None
    return metadata


def map_tensors(path: Path) -> dict[str, Tensor]:
    """Return memory-mapped tensors, without verifying their checksums."""
    return load_file(path)


def _compute_text_crc(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _view_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


@cache
def _get_dtype_name(dtype: torch.dtype) -> str:
    content = save({"": torch.empty(0, dtype=dtype)})
    return json.loads(content[LENGTH_PREFIX_BYTES:])[""]["dtype"]
