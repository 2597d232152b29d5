"""PyTorch data sets and loaders as sources."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import (
    SMALL_SETTINGS,
    make_blobs,
    make_reviews,
    states_equal,
    train_small,
    train_text,
)
from PIL import Image
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import fwdfwd
from fwdfwd.config.validation import resolve_settings
from fwdfwd.data import mapped
from fwdfwd.data.inputs import Inputs
from fwdfwd.data.readers.sources import get_loader_batch_size, read
from fwdfwd.data.rows import is_on_disk
from fwdfwd.data.schema import Schema
from fwdfwd.errors import DataError
from fwdfwd.training.setup import prepare_training
from fwdfwd.training.trainer import Trainer

X, Y = make_blobs(90, (2, 4, 4))
BLOBS = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))


class MapDataset(data.Dataset):
    def __init__(self, get_item, length=90):
        self.get_item = get_item
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get_item(index)


class StreamDataset(data.IterableDataset):
    def __init__(self, get_item, length=90):
        self.get_item = get_item
        self.length = length

    def __iter__(self):
        return map(self.get_item, range(self.length))


class ShuffledBatchSampler:
    def __init__(self, indices, batch_size, drop_last):
        self.indices = indices
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self):
        shuffled = random.sample(self.indices, len(self.indices))
        return iter(data.BatchSampler(shuffled, self.batch_size, self.drop_last))


class RandomHalfSampler:
    def __iter__(self):
        return iter(torch.randperm(90)[:45].tolist())


def get_noisy_item(index):
    noise = torch.randn(2, 4, 4) + float(np.random.rand()) + random.random()
    return torch.from_numpy(X[index]) + 0.1 * noise, Y[index]


def get_indexed_item(index):
    """Return the row's index and a random value as x."""
    return torch.tensor([index, random.random()]), index % 3


def train_blocks(source, **options):
    def make_blocks():
        return [nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU()), nn.Conv2d(4, 4, 1)]

    options = {"epochs": 3, "min_steps": 0, "batch_size": 16, "device": "cpu", **options}
    return fwdfwd.train(source, blocks=make_blocks, **options)


def make_batches(source, test=None, **changes):
    """Return the splits of `source`, and batches of its unscaled training rows."""
    settings = resolve_settings(
        {"method": "every-layer", "widths": [8], "scaling": "none", "batch_size": 16, **changes}
    )
    inputs = Inputs.read(source, test, Schema(needs_labels=settings.needs_labels))
    splits, _ = inputs.split(0.1)
    device = torch.device("cpu")
    setup = prepare_training(settings, splits, inputs.dataset.schema, device)
    return splits, Trainer(setup, device).make_batches(setup)


def collect_epoch(batches, epoch):
    """Return an epoch's inputs and labels, sorted by the first column."""
    inputs, labels = map(torch.cat, zip(*batches.iterate_epoch(epoch), strict=True))
    order = inputs[:, 0].argsort()
    return inputs[order].float(), labels[order]


def get_rng_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


@pytest.mark.parametrize(
    "source",
    [
        BLOBS,
        MapDataset(lambda index: [X[index], int(Y[index])]),
        MapDataset(lambda index: (BLOBS[index][0].clone().requires_grad_(), [float(Y[index])])),
        MapDataset(lambda index: (BLOBS[index][0].to_sparse(), Y[index])),
        StreamDataset(BLOBS.__getitem__),
        DataLoader(BLOBS, 16, shuffle=True, drop_last=True, num_workers=1),
        DataLoader(list(zip(X, Y, strict=True)), 16),
        DataLoader(StreamDataset(BLOBS.__getitem__), 16, drop_last=True),
        DataLoader(StreamDataset(lambda index: BLOBS[30 * index : 30 * index + 30], 3), None),
        DataLoader(BLOBS, None, sampler=data.BatchSampler(data.RandomSampler(BLOBS), 16, True)),
        DataLoader(BLOBS, 16, sampler=data.DistributedSampler(BLOBS, 1, 0, shuffle=False)),
    ],
)
def test_source_gives_the_same_split_as_arrays(source):
    split = read(source).main
    assert split.x.shape == (90, 2, 4, 4)
    assert split.x.dtype == np.float32
    assert split.fingerprint == read((X, Y)).main.fingerprint


def test_run_on_a_loader_equals_the_run_on_arrays():
    test_x, test_y = make_blobs(30, (2, 4, 4), seed=1)
    test = TensorDataset(torch.from_numpy(test_x), torch.from_numpy(test_y))
    expected = train_blocks((X, Y), test=(test_x, test_y))
    run = train_blocks(DataLoader(BLOBS, 7, shuffle=True), test=test)
    assert states_equal(run.model.state_dict(), expected.model.state_dict())
    assert run.evaluate(DataLoader(test, 8)).error == expected.summary.test_error

    unlabelled = TensorDataset(torch.from_numpy(test_x))
    shuffled = DataLoader(test, 8, shuffle=True, drop_last=True)
    one_hot = MapDataset(lambda index: (test_x[index], torch.eye(3)[0]), 30)
    for source in unlabelled, shuffled, one_hot, StreamDataset(test_x.__getitem__, 30):
        assert np.array_equal(run.predict_proba(source), expected.predict_proba(test_x))
    assert np.array_equal(run.transform(unlabelled), expected.transform(test_x))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.SubsetRandomSampler([70, 3, 41, 8, 12]), "batch_size": 2},
        {"sampler": data.SubsetRandomSampler(torch.tensor([70, 3, 41, 8, 12]))},
        {"sampler": [3, 8, 12, 41, -20], "batch_size": 2, "drop_last": True},
        {"batch_sampler": [[3, 8], [12, 41, 70]]},
        {"batch_sampler": ShuffledBatchSampler([70, 3, 41, 8, 12], 2, drop_last=True)},
    ],
)
def test_loader_gives_only_the_rows_of_its_sampler(options):
    split = read(DataLoader(BLOBS, **options)).main
    assert np.array_equal(split.x, X[[3, 8, 12, 41, 70]])
    assert np.array_equal(split.y, Y[[3, 8, 12, 41, 70]])


@pytest.mark.parametrize(
    "sampler",
    [
        data.WeightedRandomSampler([1.0] * 90, 90),
        data.RandomSampler(BLOBS, replacement=True),
        data.RandomSampler(BLOBS, num_samples=10),
        RandomHalfSampler(),
        itertools.cycle(range(90)),
    ],
)
def test_resampling_sampler_is_rejected(sampler):
    with pytest.raises(DataError, match="class_weight"):
        read(DataLoader(BLOBS, 16, sampler=sampler))


@pytest.mark.parametrize("dataset_class", [MapDataset, StreamDataset])
def test_collate_function_is_applied(dataset_class):
    def collate(items):
        return np.stack([2 * item["x"] for item in items]), [item["y"] for item in items]

    dataset = dataset_class(lambda index: {"x": X[index], "y": "abc"[Y[index]]})
    split = read(DataLoader(dataset, 16, drop_last=True, collate_fn=collate)).main
    assert np.array_equal(split.x, 2 * X)
    assert split.y.tolist() == ["a", "b", "c"] * 30


def test_loader_batch_size():
    assert get_loader_batch_size(DataLoader(BLOBS, 7)) == 7
    batch_sampler = data.BatchSampler(range(90), 5, False)
    assert get_loader_batch_size(DataLoader(BLOBS, batch_sampler=batch_sampler)) == 5
    assert get_loader_batch_size(DataLoader(BLOBS, batch_sampler=[[0, 1]])) is None
    assert get_loader_batch_size(BLOBS) is None
    assert get_loader_batch_size("digits") is None


@pytest.mark.parametrize(
    ("mode", "shape"), [("L", (5, 6)), ("1", (5, 6)), ("RGB", (5, 6, 3)), ("P", (5, 6, 3))]
)
def test_pil_images_are_read_as_pixels(mode, shape):
    image = Image.new("RGB", (6, 5), "white").convert(mode)
    split = read(MapDataset(lambda index: (image, index), 2)).main
    assert split.x.dtype == np.uint8
    assert np.array_equal(split.x, np.full((2, *shape), 255))


def test_texts_train_like_a_list():
    texts, labels = make_reviews(60)
    dataset = MapDataset(lambda index: (texts[index], labels[index]), 60)
    expected = train_text((texts, labels), **SMALL_SETTINGS).predict_proba(texts)
    run = train_text(dataset, **SMALL_SETTINGS)
    assert np.array_equal(run.predict_proba(MapDataset(texts.__getitem__, 60)), expected)


def test_token_ids_reach_the_embedding_exactly():
    received = set()

    class RecordingEmbedding(nn.Embedding):
        def forward(self, ids):
            received.update(ids.flatten().tolist())
            return super().forward(ids).mean(1)

    ids = 70_000 - torch.arange(360).view(90, 4)
    dataset = TensorDataset(ids, torch.from_numpy(Y))
    options = {"epochs": 1, "min_steps": 0, "device": "cpu"}
    fwdfwd.train(dataset, blocks=lambda: [RecordingEmbedding(70_001, 2)], **options)
    assert received - {0} == set(ids.flatten().tolist())  # Shape inference passes zeros.


@pytest.mark.parametrize("dataset_class", [MapDataset, StreamDataset])
def test_reused_buffer_is_copied(dataset_class):
    buffer = torch.zeros(2)
    split = read(dataset_class(lambda index: (buffer.fill_(index), index % 2))).main
    assert split.x[:, 0].tolist() == list(range(90))


@pytest.mark.parametrize("dataset_class", [MapDataset, StreamDataset])
def test_large_data_is_spilled_in_bounded_memory(dataset_class, monkeypatch):
    monkeypatch.setattr(mapped, "LARGE_BYTES", 1 << 20)
    dataset = dataset_class(lambda index: (np.full(4096, index, np.float32), index % 2), 2000)
    tracemalloc.start()
    try:
        split = read(dataset).main
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert is_on_disk(split.x)
    assert peak_bytes < split.x.nbytes / 3
    assert split.x[:, -1].tolist() == list(range(2000))


def test_file_error_while_spilling_names_the_data_set(monkeypatch):
    def get_item(index):
        if index == 80:
            raise FileNotFoundError("80.png")
        return BLOBS[index]

    monkeypatch.setattr(mapped, "LARGE_BYTES", 1)
    with pytest.raises(DataError, match=r"MapDataset could not read an item: 80\.png"):
        read(MapDataset(get_item))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (MapDataset(lambda index: {"image": X[0], "label": 0}), "dict with keys.*'image'"),
        (MapDataset(lambda index: (X[0], {"boxes": 0})), "dict with keys.*'boxes'"),
        (MapDataset(lambda index: (X[0], 0, index)), "tuple of 3 elements"),
        (MapDataset(lambda index: (np.ones(2 + index // 80), 0)), r"shape, got \(2,\) and \(3,\)"),
        (MapDataset(lambda index: (X[0].astype(float if index else "u1"), 0)), "same dtype"),
        (MapDataset(lambda index: ("text" if index else X[0], 0)), "string as x"),
        (MapDataset(lambda index: (None, 0)), "got NoneType"),
        (MapDataset(lambda index: (X[0] * np.nan, 0)), "NaN"),
        (MapDataset(BLOBS.__getitem__, 0), "is empty"),
        (StreamDataset(BLOBS.__getitem__, 0), "is empty"),
        (data.Dataset(), "no __len__"),
        (TensorDataset(torch.from_numpy(X)), "have no labels"),
        (MapDataset(lambda index: (X[0], index or None)), "labels are missing"),
        (MapDataset(lambda index: (X[0], torch.eye(3)[0])), "one-hot"),
        (DataLoader(BLOBS, None), "batch_size=None"),
        (DataLoader(BLOBS, sampler=["a"]), "integer indices"),
        (DataLoader(BLOBS, sampler=data.DistributedSampler(BLOBS, 2, 0)), "1/2 of the rows"),
        (DataLoader(BLOBS, 9, collate_fn=lambda items: (X[:8], Y[:8])), "8 rows from 9 items"),
        (DataLoader(BLOBS, 9, collate_fn=lambda items: (X[:9], 0)), "first axis"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(DataError, match=message):
        read(source)


def test_each_epoch_draws_the_training_rows_again():
    loader = DataLoader(MapDataset(get_indexed_item), sampler=range(10, 90))
    # Under the fixed seed, the test rows equal the first training rows, which are then removed.
    test = DataLoader(MapDataset(get_indexed_item), sampler=range(10, 20))
    splits, batches = make_batches(loader, test)
    assert splits.excluded == {"training rows that duplicate a test row": 10}
    fixed = torch.from_numpy(splits.train.x[:])
    first, labels = collect_epoch(batches, 0)
    second, _ = collect_epoch(batches, 1)
    assert len(first) == 70 - len(splits.validation)
    assert first[:, 0].tolist() == second[:, 0].tolist() == fixed[:, 0].tolist()
    assert torch.equal(labels, first[:, 0].long() % 3)
    assert len(torch.cat([fixed, first, second])[:, 1].unique()) == 3 * len(first)
    assert torch.equal(collect_epoch(batches, 0)[0], first)
    assert not torch.equal(collect_epoch(make_batches(loader, test, seed=1)[1], 0)[0], first)


def test_unlabelled_rows_are_drawn_again():
    dataset = MapDataset(lambda index: (get_indexed_item(index)[0], [0, 1, 2, -1][index % 4]))
    splits, batches = make_batches(dataset, method="unsupervised", negatives="self-contrast")
    inputs, labels = collect_epoch(batches, 0)
    assert len(inputs) == len(splits.train) + len(splits.unlabelled)
    assert labels.tolist() == [[0, 1, 2, -1][int(index) % 4] for index in inputs[:, 0]]
    assert not torch.equal(inputs, collect_epoch(batches, 1)[0])
    labelled, _ = collect_epoch(batches.select_labelled(), 0)
    assert labelled[:, 0].tolist() == splits.train.x[:][:, 0].tolist()


def test_random_texts_are_encoded_in_each_epoch():
    texts, labels = make_reviews(60)
    read_indices = []

    def get_item(index):
        read_indices.append(index)
        return f"{texts[index]} film{random.randrange(30)}", labels[index]

    counts = []
    run = train_text(
        MapDataset(get_item, 60),
        on_epoch=lambda _: counts.append(len(read_indices)),
        **SMALL_SETTINGS,
    )
    assert counts[1] - counts[0] == run.summary.splits["train"]


def test_deterministic_data_set_is_not_read_during_training():
    dataset = MapDataset(BLOBS.__getitem__)
    splits, batches = make_batches(dataset)
    dataset.get_item = None
    assert len(collect_epoch(batches, 0)[0]) == len(splits.train)


def test_rare_transform_is_detected():
    dataset = MapDataset(lambda i: ([i, random.random() if i == 301 else 0], i % 3), 600)
    assert read(dataset).main.reader.needs_rereading


def test_augmented_run_resumes_exactly_and_preserves_global_rng():
    def interrupt(epoch):
        raise KeyboardInterrupt

    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(MapDataset(get_noisy_item), 16, shuffle=True, generator=generator)
    states = get_rng_states(), generator.get_state().tolist()
    expected = train_blocks(loader)
    assert (get_rng_states(), generator.get_state().tolist()) == states

    get_noisy_item(0)  # This advances the global generators.
    with pytest.raises(KeyboardInterrupt):
        train_blocks(loader, out="interrupted", on_epoch=interrupt)
    with pytest.raises(DataError, match="has changed"):
        fwdfwd.resume("interrupted", data=BLOBS)
    resumed = fwdfwd.resume("interrupted", data=loader)
    assert states_equal(resumed.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize(
    ("dataset", "message", "is_reread"),
    [
        (StreamDataset(get_indexed_item), "read only once", False),
        (MapDataset(lambda i: ([i, random.random()], random.randrange(2))), "labels", False),
        (MapDataset(lambda i: ([i, random.SystemRandom().random()], i % 2)), "resumed", True),
    ],
)
def test_unsupported_randomness_gives_a_warning(dataset, message, is_reread):
    with pytest.warns(UserWarning, match=message):
        _, batches = make_batches(dataset)
    assert torch.equal(collect_epoch(batches, 0)[0], collect_epoch(batches, 1)[0]) != is_reread


def test_label_that_changes_during_training_is_rejected():
    dataset = MapDataset(get_indexed_item)
    _, batches = make_batches(dataset)
    dataset.get_item = lambda index: get_indexed_item(index + 1)
    with pytest.raises(DataError, match=r"label of item \d+ changed"):
        collect_epoch(batches, 0)


def test_sweep_takes_a_loader():
    loader = DataLoader(MapDataset(get_noisy_item), 16, shuffle=True)
    sweep = fwdfwd.sweep(loader, seeds=1, jobs=1, device="cpu", **SMALL_SETTINGS)
    assert sweep.cells[0].runs[0].summary.test_errors == train_small(loader).summary.test_errors
