"""Array files, downloads, hold-out splits and feature scaling."""

import gzip
import hashlib
import shutil
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from helpers import make_blobs
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import load_digits

from fwdfwd import DataError
from fwdfwd.core import rng
from fwdfwd.data.dataset import Split
from fwdfwd.data.preprocessing.features import Features
from fwdfwd.data.readers import downloads
from fwdfwd.data.readers.sources import read
from fwdfwd.data.schema import Schema
from fwdfwd.data.splits import hold_out
from fwdfwd.runs.migrations import migrate_manifest

IMAGES = np.arange(72, dtype=np.uint8).reshape(6, 3, 4)
LABELS = np.arange(6, dtype=np.uint8) % 2


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(directory, name="{}-{}-idx{}-ubyte", compress=bytes):
    directory.mkdir(parents=True, exist_ok=True)
    for split, rows in [("train", slice(4)), ("t10k", slice(4, 6))]:
        for part, array in [("images", IMAGES[rows]), ("labels", LABELS[rows])]:
            (directory / name.format(split, part, array.ndim)).write_bytes(
                compress(encode_idx(array))
            )
    return directory


def assert_equals_sample(dataset):
    assert np.array_equal(dataset.main.x, IMAGES[:4])
    assert np.array_equal(dataset.test.x, IMAGES[4:])
    assert dataset.main.y.tolist() + dataset.test.y.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("name", "compress", "subdirectory"),
    [
        ("{}-{}-idx{}-ubyte", bytes, ""),
        ("{}-{}-idx{}-ubyte.gz", gzip.compress, ""),
        ("{}-{}-idx{}-ubyte.gz", bytes, ""),
        ("{}-{}.IDX{}-UBYTE", bytes, ""),
        ("kmnist-{}-{}-idx{}-ubyte.gz", gzip.compress, "raw"),
    ],
)
def test_idx_directory_layouts(name, compress, subdirectory, tmp_path):
    directory = write_idx(tmp_path / "d" / subdirectory, name, compress)
    (directory / "._train-images-idx3-ubyte").write_bytes(b"macOS metadata")
    assert_equals_sample(read(tmp_path / "d"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_idx(IMAGES[:4])[:-1], "truncated"),
        (encode_idx(IMAGES[:4]) + b"more", "corrupt"),
        (gzip.compress(encode_idx(IMAGES[:4]), mtime=0)[:-9], "truncated"),
        (b"", "truncated"),
        (b"<html>404</html>", "not an IDX file"),
        (struct.pack(">HBB3I", 0, 8, 3, 2**31, 999, 999), "the limit is"),
        (encode_idx(IMAGES[:3]), "3 rows of inputs but 4 labels"),
    ],
)
def test_invalid_idx_file_is_rejected(content, message, tmp_path):
    (write_idx(tmp_path / "d") / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read(tmp_path / "d")


def test_two_data_sets_in_one_directory_are_rejected(tmp_path):
    for name in "ab":
        write_idx(tmp_path / "d" / name)
    with pytest.raises(DataError, match="Both"):
        read(tmp_path / "d")


@pytest.mark.parametrize(("version", "axes"), [(1, (0, 1, 2)), (2, (0, 2, 1))])
def test_emnist_is_transposed_except_for_format_1_runs(version, axes, tmp_path):
    directory = write_idx(tmp_path / "d", "emnist-digits-{}-{}-idx{}-ubyte")
    schema = Schema(version=version)
    assert migrate_manifest({"format": 1})["input_schema"]["version"] == 1
    assert np.array_equal(read(directory, schema=schema).main.x, IMAGES[:4].transpose(axes))


def test_idx_labels_without_images_are_rejected(tmp_path):
    (write_idx(tmp_path / "d") / "t10k-images-idx3-ubyte").unlink()
    with pytest.raises(DataError, match="y_test, but not their inputs"):
        read(tmp_path / "d")


def test_unused_arrays_are_counted():
    np.savez("k.npz", x=IMAGES, y=LABELS, x_val=IMAGES)
    assert read("k.npz").excluded == {"unused array x_val": 1}


def test_npz_layouts():
    np.savez(
        "k.npz", x_train=IMAGES[:4], y_train=LABELS[:4, None], x_test=IMAGES[4:], y_test=LABELS[4:]
    )
    assert_equals_sample(read("k.npz"))
    np.savez_compressed("p.npz", X=np.asfortranarray(IMAGES), y=LABELS.astype(float))
    assert read("p.npz").main.fingerprint == Split(IMAGES, LABELS).fingerprint
    assert read("p.npz").test is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": IMAGES}, "holds data. It needs x and y"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "astype"),
        (
            {"x": np.where(IMAGES == 30, np.nan, 1), "y": LABELS},
            "NaN.* 1 of 6 rows, first at index 2",
        ),
        ({"x": IMAGES * 1e300, "y": LABELS}, "beyond float32"),
        ({"x": IMAGES, "y": LABELS * np.nan}, "NaN"),
        ({"x": IMAGES, "y": np.eye(6)}, "one-hot"),
        ({"x": IMAGES.astype(str), "y": LABELS}, "real numbers"),
        ({"x": LABELS, "y": LABELS}, r"shape \(6,\)"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "empty"),
    ],
)
def test_invalid_arrays_are_rejected(arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(DataError, match=message):
        read("bad.npz")


def test_invalid_paths_are_rejected(tmp_path):
    for name in "text.npz", "table.doc":
        (tmp_path / name).write_text("a,b")
    for path, message in [
        ("text.npz", "cannot be read"),
        ("table.doc", "Pass an .npz"),
        ("mnst", "one of: digits"),
        (".", "no IDX"),
    ]:
        with pytest.raises(DataError, match=message):
            read(path)


def test_digits_match_scikit_learn():
    digits = read("digits")
    reference = load_digits()
    train, held_out = hold_out(
        Split.from_arrays(reference.images.astype(np.uint8), reference.target), 0.2
    )
    assert digits.main.fingerprint == train.fingerprint
    assert digits.test.fingerprint == held_out.fingerprint


@given(st.lists(st.integers(1, 60), min_size=2, max_size=8), st.floats(0, 0.9))
def test_hold_out_is_a_stratified_partition(counts, fraction):
    y = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    train, held_out = hold_out(Split(np.arange(len(y))[:, None], y), fraction)
    assert sorted([*train.x[:, 0], *(held_out.x[:, 0] if held_out else [])]) == list(range(len(y)))
    for label, count in enumerate(counts):
        assert (train.y == label).sum() == pytest.approx(count * (1 - fraction), abs=1.001)
        assert label in train.y


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """`mnist` from a loopback server, behind a mirror that lacks it and one that corrupts it."""
    valid_directory = write_idx(tmp_path / "www" / "good", "{}-{}-idx{}-ubyte.gz", gzip.compress)
    write_idx(tmp_path / "www" / "corrupt", "{}-{}-idx{}-ubyte.gz", lambda data: data[:-1])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "www")
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    mirrors = [f"http://127.0.0.1:{server.server_port}/{m}/" for m in ("absent", "corrupt", "good")]
    digests = {
        p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in valid_directory.iterdir()
    }
    assert digests.keys() == downloads.DOWNLOADS["mnist"].sha256.keys()
    monkeypatch.setitem(downloads.DOWNLOADS, "mnist", downloads.Download(tuple(mirrors), digests))
    monkeypatch.setattr(downloads, "RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield valid_directory
    server.shutdown()
    server.server_close()


def test_download_tries_mirrors_replaces_corrupt_files_and_is_cached(mirror_directory, tmp_path):
    assert_equals_sample(read("mnist"))
    next((tmp_path / "cache" / "mnist").iterdir()).write_bytes(b"damaged")
    assert_equals_sample(read("mnist"))
    mirror_directory.rename(tmp_path / "gone")
    assert_equals_sample(read("mnist"))


def test_download_error_explains_how_to_pass_a_local_copy(mirror_directory, tmp_path):
    mirror_directory.rename(tmp_path / "gone")
    with pytest.raises(DataError, match=r"(?s)wrong checksum.*local copy.*fwdfwd train path"):
        read("mnist")


def test_imdb_by_name_is_one_archive_read_in_the_cache(mirror_directory, tmp_path, monkeypatch):
    for name in "train/pos/a", "train/neg/b", "test/pos/c":
        (path := tmp_path / "aclImdb" / f"{name}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    (file,) = downloads.DOWNLOADS["imdb"].sha256
    shutil.make_archive(
        mirror_directory / file.removesuffix(".tar.gz"), "gztar", tmp_path, "aclImdb"
    )
    digests = {file: hashlib.sha256((mirror_directory / file).read_bytes()).hexdigest()}
    local = downloads.Download(downloads.DOWNLOADS["mnist"].mirrors, digests)
    monkeypatch.setitem(downloads.DOWNLOADS, "imdb", local)
    assert read("imdb").test.x.tolist() == ["test/pos/c"]
    assert [path.name for path in (tmp_path / "cache").rglob("*")] == ["imdb", file]


def fit_features(x, *options):
    features = Features(tuple(x.shape[1:]), *options)
    features.fit(x, torch.arange(len(x)) % 2, rng.make_generator(0, "features"))
    return features


def test_scalings():
    x = torch.tensor([[0.0, 5, 100], [2, 5, 400]])
    assert fit_features(x, "standardise")(x).tolist() == [[-1, 0, -1], [1, 0, 1]]
    assert fit_features(x, "range", 0.5)(x)[:, 2].tolist() == [0.5, 1]
    centred = fit_features(x, "centre")(x)
    torch.testing.assert_close(centred[0], -centred[1])
    torch.testing.assert_close(centred.square().mean(1), torch.ones(2))


def test_components_maximize_variance():
    torch.manual_seed(0)
    spread = torch.ones(60).index_put([torch.tensor([7, 3])], torch.tensor([30.0, 10.0]))
    basis = fit_features(torch.randn(500, 60) * spread, "centre", 1.0, 2).basis
    assert basis[7, 0].abs() > 0.99
    assert basis[3, 1].abs() > 0.99


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_duplicates_share_a_split_unless_they_repeat_by_chance(convert):
    x, y = make_blobs(100, (6,))
    train, held_out = hold_out(Split.from_arrays(convert(np.tile(x, (3, 1))), np.tile(y, 3)), 0.2)
    first_column_values = [set(sparse.csr_array(part.x)[:, [0]].data) for part in (train, held_out)]
    assert len(held_out) == 60
    assert first_column_values[0].isdisjoint(first_column_values[1])
    signs = np.tile(x[:, :2] > 0, (3, 1)) + 1.0
    assert len(hold_out(Split.from_arrays(convert(signs), np.tile(y, 3)), 0.2)[1]) == 60
