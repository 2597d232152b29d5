"""Directory layouts and archives, with text files as the samples."""

import gzip
import io
import os
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest

from fwdfwd import DataError
from fwdfwd.data import dataset
from fwdfwd.data.readers import archives, directories
from fwdfwd.data.readers.sources import read

IMDB_FILES = {
    "train/pos/1_9.txt": "fine",
    "train/neg/0_1.txt": "awful",
    "train/neg/1_1.TXT": "",
    "train/unsup/0_0.txt": "a film",
    "test/pos/0_8.txt": "très bon",
    "test/neg/0_2.txt": "dull",
    "test/urls_pos.txt": "http://",
    "README": "-",
    "imdbEr.txt": "0.1",
    "train/labeledBow.feat": "1:1",
    "train/pos/._1_9.txt": "metadata",
}
requires_links = pytest.mark.skipif(os.name != "posix", reason="needs links")


def write_files(files, directory="data"):
    for name, text in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    return directory


def write_layout(names):
    """Write files whose content is their name. The default suffix is .txt."""
    return write_files({name if "." in name else f"{name}.txt": name for name in names.split()})


def get_rows(split):
    return list(zip(split.x.tolist(), split.labels.tolist(), strict=True))


@pytest.mark.parametrize("format", ["directory", "zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("wrapper", ["", "aclImdb", "a/b"])
def test_imdb_layout(format, wrapper, tmp_path):
    write_files(IMDB_FILES, f"data/{wrapper}")
    path = "data" if format == "directory" else shutil.make_archive("packed", format, "data")
    paths_before = sorted(tmp_path.rglob("*"))
    actual = read(path)
    assert get_rows(actual.train) == [("awful", "neg"), ("", "neg"), ("fine", "pos")]
    assert get_rows(actual.test) == [("dull", "neg"), ("très bon", "pos")]
    assert actual.unlabelled.x.tolist() == ["a film"]
    assert actual.excluded == {
        "files in no class": 1,
        "files outside train and test": 1,
        "files that are not .txt": 2,
        "hidden files and directories": 1,
    }
    assert read(path, labelled=False).test.x.tolist() == ["dull", "très bon"]
    assert sorted(tmp_path.rglob("*")) == paths_before


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        ("bus/a train/b README", ["bus", "train"], None),
        ("x/2020/a x/2021/b y/c", ["x", "x", "y"], None),
        ("1/a 10/b", [1, 10], None),
        ("train/1/a train/x/b test/1/c", ["1", "x"], ["1"]),
        ("Train/x/a Train/y/b val/x/c TEST/y/d", ["x", "y"], ["y"]),
        ("train/x/a train/y/b val/x/c", ["x", "y"], None),
        ("train/x/a train/y/b test/y/c test/unsup/d", ["x", "y"], ["y"]),
        ("train2017/x/a train2017/y/b test2017/x/c", ["x", "y"], ["x"]),
        ("test/x/a", None, ["x"]),
    ],
)
def test_labels_of_other_layouts(names, train, test):
    actual = read(write_layout(names))
    assert [split and split.y.tolist() for split in (actual.train, actual.test)] == [train, test]


@pytest.mark.parametrize("directory", ["test", "test/images", "test/test", "test/unlabelled"])
def test_test_directory_without_classes_is_unlabelled(directory):
    actual = read(write_layout(f"train/x/a train/y/b {directory}/c {directory}/d"))
    assert actual.test.x.tolist() == [f"{directory}/c", f"{directory}/d"]
    assert actual.test.y is None


def test_directory_that_may_be_a_split_or_a_class_is_rejected():
    with pytest.raises(DataError, match="'train' beside 'bus' may be a split or a class"):
        read(write_layout("bus/2020/a train/2020/b"))


@pytest.mark.parametrize(
    "names",
    [
        "a retakes/b z",
        "a test/b",
        "other/a test/x/b",
        "test/x/a val/x/b",
        "a/unlabelled/a a/x/b unsup/c z/d",
        "bus/a test/b train/c",
        "x/test/a x/train/b y/c",
    ],
)
def test_prediction_reads_every_file_in_order(names):
    actual = read(write_layout(names), labelled=False)
    assert actual.main.x.tolist() == names.split()
    assert (actual.test, actual.unlabelled, actual.excluded) == (None, None, {})


@pytest.mark.parametrize(
    "names", ["y/a.md", "y/a y/b.md y/c.md y/d.md", "y/deep/a.eml y/deep/b.eml"]
)
def test_class_that_would_lose_all_or_many_files_is_rejected(names):
    with pytest.raises(DataError, match=r"Class 'y' has . usable files .* such as y/"):
        read(write_layout(f"x/a z/a {names}"))
    assert read("data", labelled=False).excluded["files that are not .txt"] > 0


def test_stray_files_and_metadata_are_counted():
    actual = read(write_layout("x/a x/b.pdf y/c runs/1/config.toml .git/a .git/b"))
    assert actual.main.y.tolist() == ["x", "y"]
    assert actual.excluded == {"files that are not .txt": 2, "hidden files and directories": 1}


@requires_links
def test_links_are_followed_in_directories_and_tar_archives(tmp_path):
    write_layout("x/a y/c")
    os.link("data/x/a.txt", "data/y/b.txt")
    Path("data/x/0.txt").symlink_to("../y/c.txt")
    expected = [("y/c", "x"), ("x/a", "x"), ("x/a", "y"), ("y/c", "y")]
    assert get_rows(read(shutil.make_archive("d", "tar", "data")).main) == expected
    Path("data/x/loop").symlink_to(tmp_path / "data")
    assert get_rows(read("data").main) == expected


@requires_links
@pytest.mark.parametrize("name", ["y/b.txt", "z"])
def test_broken_link_is_rejected(name):
    Path(write_layout("x/a y/c"), name).symlink_to("missing.txt")
    for path in "data", shutil.make_archive("d", "tar", "data"):
        with pytest.raises(DataError, match=f"{name} is a broken link|unresolved link, {name}"):
            read(path)


def test_symbolic_link_in_a_zip_archive_is_not_read_as_a_text():
    info = zipfile.ZipInfo("x/a.txt")
    info.external_attr = stat.S_IFLNK << 16
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr(info, "b.txt")
    with pytest.raises(DataError, match=r"x/a\.txt .* symbolic link"):
        read("d.zip")


def test_sparse_tar_member_is_expanded():
    info = tarfile.TarInfo("x/a.txt")
    info.size = 4
    info.pax_headers = {"GNU.sparse.map": "0,2,5,2", "GNU.sparse.size": "7"}
    with tarfile.open("d.tar", "w") as archive:
        archive.addfile(info, io.BytesIO(b"abcd"))
    assert archives.read_members(Path("d.tar"), lambda m: m.read()) == {"x/a.txt": b"ab\0\0\0cd"}


def test_repeated_member_name_is_rejected():
    write_layout("x/a y/b")
    with tarfile.open("d.tar", "w") as archive:
        archive.add("data/x/a.txt", "x/a.txt")
        archive.add("data/y/b.txt", "./x/a.txt")
    with pytest.raises(DataError, match=r"two members named x/a\.txt"):
        read("d.tar")


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_names_without_the_utf8_flag(encoding):
    name = "Köln".encode(encoding)
    placeholder = "Q" * len(name)
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr(f"{placeholder}/a.txt", "a")
        archive.writestr("Ulm\\b.txt", "b")
    Path("d.zip").write_bytes(Path("d.zip").read_bytes().replace(placeholder.encode(), name))
    assert read("d.zip").main.y.tolist() == ["Köln", "Ulm"]


def test_deflate64_error_advises_extraction():
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr("x/a.txt", "a")
        archive.infolist()[0].compress_type = 9
    with pytest.raises(DataError, match=r"not supported.*Deflate64.*extracting"):
        read("d.zip")


def test_corrupt_archives_are_rejected():
    write_files({f"{label}/{n}.txt": f"text {n}" for label in "xy" for n in range(9)})
    tar_bytes = Path(shutil.make_archive("d", "tar", "data")).read_bytes()
    zip_bytes = Path(shutil.make_archive("d", "zip", "data")).read_bytes()
    gzip_bytes = gzip.compress(tar_bytes)
    with tarfile.open("d.tar") as archive:
        last = archive.getmembers()[-1]
    for name, content in [
        ("a.tar", tar_bytes[: last.offset]),
        ("b.tar", tar_bytes[: last.offset_data + 2]),
        ("c.tar", tar_bytes[: last.offset] + b"?" * 512 + tar_bytes[last.offset + 512 :]),
        ("a.tar.gz", gzip_bytes[: len(gzip_bytes) // 2]),
        ("b.tar.gz", gzip_bytes[:-8] + bytes(8)),
        ("c.tar.gz", b"<html>"),
        ("a.zip", zip_bytes[:-30]),
    ]:
        Path(name).write_bytes(content)
        with pytest.raises(DataError, match="truncated, corrupt"):
            read(name)


def test_large_archive_is_cached_until_it_changes(monkeypatch):
    expected = read(shutil.make_archive("d", "gztar", write_files(IMDB_FILES)))
    monkeypatch.setattr(directories, "MIN_CACHED_BYTES", 0)
    first = read("d.tar.gz")
    with monkeypatch.context() as patch:
        patch.setattr(tarfile.TarFile, "open", lambda *_: pytest.fail("It was parsed again."))
        second = read("d.tar.gz")
    for actual in first, second:
        assert get_rows(actual.train) == get_rows(expected.train)
        assert actual.excluded == expected.excluded
    changed = shutil.make_archive("d", "gztar", write_files({"test/neg/0_2.txt": "new"}))
    assert read(changed).test.x[0] == "new"


def test_text_size_limit_is_checked_before_reading(monkeypatch):
    with zipfile.ZipFile("big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/a.txt", " " * 10**6)
    monkeypatch.setattr(dataset, "MAX_TEXT_BYTES", 10**5)
    monkeypatch.setattr(zipfile.ZipFile, "read", lambda *_: pytest.fail("It was decompressed."))
    with pytest.raises(DataError, match="the limit"):
        read("big.zip")


def test_expansion_limit_is_checked_from_the_header():
    info = tarfile.TarInfo("cat/huge.png")
    info.size = 1 << 41
    Path("huge.tar").write_bytes(info.tobuf() + bytes(2048))
    with pytest.raises(DataError, match="expands to over"):
        read("huge.tar")
