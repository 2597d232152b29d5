"""Read arrays from NumPy files (never unpickled), IDX files and CIFAR-10's binary batches."""

import gzip
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from numpy.lib.npyio import NpzFile

from fwdfwd.data.dataset import Array, Dataset, Split, check_size
from fwdfwd.data.schema import Schema
from fwdfwd.errors import DataError

INPUT_WORD = re.compile(r"(?<![a-z])(x|features|images|inputs|data)(?![a-z])")
LABEL_WORDS = ("y", "labels", "targets")
IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# Also matches `train-images.idx3-ubyte`, which Windows unzippers write, and EMNIST's prefixes.
IDX_NAME = re.compile(r"(\w.*[-_])?(train|t10k|test)[-_.](images|labels)[-_.]idx\d(-\w+)?(\.gz)?")
CIFAR_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
CIFAR_CLASSES = np.array("airplane automobile bird cat deer dog frog horse ship truck".split())  # noqa: SIM905


def read_array_file(path: Path, labelled: bool, schema: Schema) -> Dataset:
    """Read an .npz file, or memory-map an .npy file and read the label file beside it."""
    if path.suffix.lower() == ".npz":
        with _report_errors(path), path.open("rb") as file, NpzFile(file) as archive:
            assert archive.zip
            check_size((sum(info.file_size for info in archive.zip.infolist()),), 1, str(path))
            return _build_dataset(archive, path, labelled, schema)
    arrays = {"x": _map_npy(path)}
    stem = path.stem.lower()
    stems = [INPUT_WORD.sub(word, stem) for word in LABEL_WORDS if INPUT_WORD.search(stem)]
    stems += [f"{stem}_{word}" for word in ("labels", "y", "targets")]
    label_paths = [other for other in path.parent.glob("*.npy") if other.stem.lower() in stems]
    if labelled and len(label_paths) == 1:
        arrays["y"] = _map_npy(label_paths[0])
    elif labelled and (label_paths or schema.needs_labels):
        raise DataError(
            f"{path} is read as inputs, so it needs one file of labels beside it, and has "
            f"{len(label_paths)}. Name it {stems[0]}.npy."
        )
    return _build_dataset(arrays, path, labelled, schema)


def read_array_directory(directory: Path, labelled: bool, schema: Schema) -> Dataset | None:
    """Read IDX files, also one level down, or else .npy files. Return None if it has neither."""
    for pattern in "*", "*/*[iI][dD][xX]*":
        if arrays := _read_idx_files(sorted(directory.glob(pattern)), schema):
            return _build_dataset(arrays, directory, labelled, schema)
    paths = {path.stem.lower(): path for path in directory.glob("*.npy")}
    if not paths.keys() & {"x", "x_train", "x_test"}:
        return None
    arrays = {name: _map_npy(path) for name, path in paths.items()}
    return _build_dataset(arrays, directory, labelled, schema)


def read_cifar(batches: dict[str, bytes], path: Path) -> Dataset:
    """Parse `batches`, sorted and keyed by name, to images (rows, 32, 32, 3) and class names."""
    if tuple(Path(name).name for name in batches) not in (CIFAR_FILES, CIFAR_FILES[5:]):
        raise DataError(f"{path} has {list(batches)}, but CIFAR-10 has {list(CIFAR_FILES)}.")
    contents = list(batches.values())
    splits = []
    with _report_errors(path):
        for group in contents[:-1], contents[-1:]:
            records = np.frombuffer(b"".join(group), np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            x = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            splits.append(Split.from_arrays(x, CIFAR_CLASSES[records[:, 0]]) if group else None)
    return Dataset(splits[0], splits[1])


@contextmanager
def _report_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # NumPy, gzip and zipfile raise many types on corrupt input.
        is_pickled = re.search("Object arrays|Python objects", str(error))
        cause = "Save labels as y.astype(str)" if is_pickled else "It is truncated or corrupt"
        raise DataError(f"{path} cannot be read ({error}). {cause}.") from None


def _map_npy(path: Path) -> Array:
    with _report_errors(path):
        return open_memmap(path, "r")


def _read_idx_files(paths: list[Path], schema: Schema) -> dict[str, Array]:
    arrays = {}
    data_sets = set()
    for path in paths:
        if not (match := IDX_NAME.fullmatch(path.name.lower())) or path.is_dir():
            continue
        data_sets.add(f"{path.parent}/{match[1] or ''}*")
        if len(data_sets) > 1:
            raise DataError(f"Both {' and '.join(sorted(data_sets))} are IDX data sets. Keep one.")
        with _report_errors(path), path.open("rb") as raw:
            # Browsers decompress downloads without renaming them, so the suffix is unreliable.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            zero, code, axis_count = struct.unpack(">HBB", file.read(4))
            if zero or code not in IDX_DTYPES:
                raise DataError(f"{path} is not an IDX file.")
            shape = struct.unpack(f">{axis_count}I", file.read(4 * axis_count))
            check_size(shape, np.dtype(IDX_DTYPES[code]).itemsize, str(path))
            array = np.empty(shape, IDX_DTYPES[code])
            if file.readinto(array.data) != array.nbytes or file.read(1):
                raise ValueError(f"its size does not match its shape {shape}")
        # EMNIST stores its images transposed. Version 1 runs were trained on them as stored.
        if match[0].startswith("emnist") and array.ndim == 3 and schema.version > 1:
            array = array.swapaxes(1, 2)
        split = match[2].replace("t10k", "test")
        arrays[f"x_{split}" if match[3] == "images" else f"y_{split}"] = array
    return arrays


def _build_dataset(
    arrays: Mapping[str, Array], path: Path, labelled: bool, schema: Schema
) -> Dataset:
    unused = {name.lower(): name for name in arrays}
    dataset = Dataset(None, schema=schema)
    for suffix in "_train" if "x_train" in unused else "", "_test":
        x_name = unused.pop(f"x{suffix}", None)
        y_name = unused.pop(f"y{suffix}", None)
        if x_name:
            y = np.array(arrays[y_name]) if y_name and labelled else None
            options = replace(dataset.schema, needs_labels=schema.needs_labels or suffix == "_test")
            part = Dataset.from_arrays(arrays[x_name], y, options, f"{path}, {x_name}")
            dataset = replace(dataset, test=part.train) if suffix == "_test" else part
        elif y_name:
            raise DataError(f"{path} has the labels {y_name}, but not their inputs x{suffix}.")
    if not (dataset.train or dataset.test):
        raise DataError(
            f"{path} holds {', '.join(arrays) or 'no arrays'}. It needs x and y, or x_train, "
            "y_train, x_test and y_test."
        )
    return replace(dataset, excluded={f"unused array {name}": 1 for name in unused.values()})
