"""Read a directory or archive of texts or images, with a subdirectory for each class."""

import hashlib
import marshal
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from fwdfwd.data.cache import Arrays, get_or_compute
from fwdfwd.data.dataset import Dataset, Split, check_size, check_text_size
from fwdfwd.data.labels import parse_labels
from fwdfwd.data.readers import images
from fwdfwd.data.readers.archives import Member, is_hidden, read_members
from fwdfwd.data.readers.array_files import CIFAR_FILES, read_cifar
from fwdfwd.data.readers.decoding import decode_text
from fwdfwd.data.schema import Schema
from fwdfwd.errors import DataError

MAX_FILE_BYTES = 1 << 30
MIN_CACHED_BYTES = 10 << 20  # Parsing a larger archive takes longer than training `fast` on it.
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
UNLABELLED = {"unsup", "unlabelled", "unlabeled"}
RESERVED_NAMES = {*UNLABELLED, "val", "valid", "validation", "dev"}
METADATA_SUFFIX = re.compile(r"(?i)\.(txt|csv|jsonl?|xml|ya?ml|toml|db|ini|safetensors)$")

Locations = dict[str, tuple[str, str]]  # Each file's split and class, either of which can be "".


def read_directory(path: Path, labelled: bool, schema: Schema) -> Dataset:
    """Read one row for each file, sorted by path. Unless `labelled`, there are no classes."""
    files = _read_files(path, schema)
    names = sorted(filterfalse(is_hidden, files), key=lambda name: name.replace("/", "\0"))
    if batches := {name: files[name] for name in names if name.endswith(CIFAR_FILES)}:
        return read_cifar(batches, path)
    thumbnails = {name: images.Thumbnail(*files[name]) for name in filter(images.is_image, names)}
    texts = [name for name in names if name.lower().endswith(".txt")]
    stems = {name.rpartition(".")[0] for name in thumbnails}  # Captions and sidecars share these.
    text_count = sum(name[:-4] not in stems for name in texts)
    is_images = bool(thumbnails and (len(thumbnails) >= text_count or schema.image_shape))
    samples = list(thumbnails) if is_images else texts
    if not samples:
        raise DataError(f"{path} holds no .txt files, no images, no x.npy and no IDX files.")
    locations = _locate_files(names, samples, labelled)
    _check_classes(samples, locations, stems if is_images else set())
    splits, excluded = _assign_splits(samples, locations, labelled, schema)
    excluded[f"files that are not {'images' if is_images else '.txt'}"] = len(names) - len(samples)
    excluded["hidden files and directories"] = len(files) - len(names)
    if is_images:
        training_names = splits.get("train") or chain(*splits.values())
        inferred = images.infer_schema([thumbnails[name] for name in training_names], schema)
        if images.get_decoding_key(inferred) != images.get_decoding_key(schema):
            return read_directory(path, labelled, inferred)  # Decode with the inferred values.
        schema = inferred
    # Parsing the classes of all splits together gives their labels the same type.
    classes = sorted({label for rows in splits.values() for label in rows.values() if label})
    labels = dict(zip(classes, parse_labels(classes).tolist(), strict=True))
    parts = {}
    for split, rows in splits.items():
        if is_images:
            x = images.stack_images([thumbnails[name] for name in rows], list(rows), schema)
        else:
            x = np.array([decode_text(files[name], name, schema.encoding) for name in rows], object)
        y = np.array([labels[label] for label in rows.values()]) if all(rows.values()) else None
        parts[split] = Split(x, y, np.array(list(rows), object))
    train, test, unlabelled = map(parts.get, ("train", "test", "unlabelled"))
    return Dataset(train, test, unlabelled, replace(schema, id="file"), dict(+excluded))


def _locate_files(names: list[str], samples: list[str], labelled: bool) -> Locations:
    parents = {name: name.rpartition("/")[0] for name in names}
    paths = {tuple(p.lower().split("/")) for p in {parents[name] for name in samples} if p}
    top_directories = {path[0] for path in paths}
    depth = 0  # The number of directories that only wrap the data, like the root of an archive.
    while (
        len(top_directories) == 1
        and top_directories.isdisjoint(SPLITS)
        and max(map(len, paths)) > 1
    ):
        paths = {path[1:] for path in paths} - {()}
        top_directories = {path[0] for path in paths}
        depth += 1
    roles = {top: SPLITS[top] for top in top_directories & SPLITS.keys()}
    for top in top_directories:  # Find a pair such as training_set and test_set.
        partners = {re.sub("train(ing)?", word, top) for word in ("test", "testing")} - {top}
        for partner in partners & top_directories:
            roles |= {top: "train", partner: "test"}
    has_pair = len(set(roles.values())) == 2
    others = top_directories - roles.keys() - RESERVED_NAMES
    # Beside "bus", a directory "train" without subdirectories is a class.
    has_splits = roles and (not others or any(path[1:] for path in paths if path[0] in roles))
    if not labelled and not (has_splits and has_pair):
        return dict.fromkeys(names, ("train", ""))
    if has_splits and others and not has_pair:
        raise DataError(
            f"The directory '{min(roles)}' beside '{min(others)}' may be a split or a class. Pass "
            "a split as DATA (extract an archive first), or rename a class."
        )
    locations = {}
    for parent in set(parents.values()):
        top, second, third, *_ = [*parent.split("/")[depth:], "", "", ""]
        split = "train"
        label = top
        if has_splits and top.lower() not in UNLABELLED:
            split = roles.get(top.lower(), "")
            label = third if second == top else second  # As in train/train/cat.
        if label.lower() in UNLABELLED and (labelled or split == "train"):
            split = "unlabelled" if split == "train" else split
            label = ""
        locations[parent] = (split, label)
    return {name: locations[parent] for name, parent in parents.items()}


def _check_classes(samples: list[str], locations: Locations, image_stems: set[str]) -> None:
    sample_counts = Counter(locations[name] for name in samples)
    unsupported = defaultdict(list)
    for name in filterfalse(METADATA_SUFFIX.search, sorted(locations.keys() - samples)):
        if all(locations[name]) and name.rpartition(".")[0] not in image_stems:
            unsupported[locations[name]].append(name)
    for location, names in unsupported.items():
        if not sample_counts[location] or len(names) > max(2, sample_counts[location] / 10):
            raise DataError(
                f"Class '{location[1]}' has {sample_counts[location]:,} usable files and "
                f"{len(names):,} of another type, such as {names[0]}. Convert or remove those."
            )


def _assign_splits(
    samples: list[str], locations: Locations, labelled: bool, schema: Schema
) -> tuple[dict[str, dict[str, str]], Counter[str]]:
    """Return each split's mapping from a sample to its class or "", and the excluded counts."""
    classes: dict[str, set[str]] = defaultdict(set)
    for split, label in {locations[name] for name in samples}:
        classes[split] |= {label} - {""}
    if len(classes["test"]) == 1 and classes["train"] and classes["test"] - classes["train"]:
        classes["test"].clear()  # A single unknown class, as in test/images/, is only a wrapper.
    # Texts beside the class directories of a split are metadata, as in IMDb. Images are not.
    keeps_all = images.is_image(samples[0]) and not (labelled and schema.needs_labels)
    splits: dict[str, dict[str, str]] = defaultdict(dict)
    excluded = Counter[str]()
    for name in samples:
        split, label = locations[name]
        if split and (label or not classes[split] or (keeps_all and not labelled)):
            splits[split][name] = label if labelled and classes[split] else ""
        elif split == "train" and keeps_all:
            splits["unlabelled"][name] = ""
        else:
            excluded["files in no class" if split else "files outside train and test"] += 1
    return splits, excluded


def _read_files(path: Path, schema: Schema) -> dict[str, Any]:
    """Map images to `Thumbnail` fields, texts and CIFAR batches to bytes, and the rest to b""."""
    sizes = Counter[str]()

    def load_member(member: Member) -> tuple[Any, ...] | bytes:
        if not member.name.lower().endswith((".txt", *images.SUFFIXES, *CIFAR_FILES)):
            return b""
        if member.size > MAX_FILE_BYTES:
            raise DataError(f"{member.name} exceeds the limit of {MAX_FILE_BYTES >> 30} GiB.")
        if not images.is_image(member.name):
            sizes["text"] += member.size
            check_text_size(sizes["text"], path)
            return member.read()
        thumbnail = images.decode_image(member.read(), f"{member.name} in {path}", schema)
        sizes["pixels"] += len(thumbnail.pixels)
        check_size((sizes["pixels"],), 1, "The set of images")
        return tuple(thumbnail)

    def serialize_files() -> Arrays:
        return {"files": np.frombuffer(marshal.dumps(read_members(path, load_member)), np.uint8)}

    if path.is_dir() or path.stat().st_size <= MIN_CACHED_BYTES:
        return read_members(path, load_member)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    # Texts are cached before decoding, so the encoding is not part of the key.
    digest.update(repr((marshal.version, images.get_decoding_key(schema))).encode())
    return marshal.loads(
        get_or_compute("archive files", digest.hexdigest(), serialize_files)["files"].data
    )
