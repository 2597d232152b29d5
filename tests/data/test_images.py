import csv
import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs, run_command, train_small
from PIL import Image, PngImagePlugin

import fwdfwd
from fwdfwd import DataError
from fwdfwd.data.readers import directories
from fwdfwd.data.readers.array_files import CIFAR_FILES
from fwdfwd.data.readers.images import load_images
from fwdfwd.data.readers.sources import read
from fwdfwd.data.schema import Schema


def make_bar(label, size=(20, 20), seed=0):
    """Return light noise with a dark bar at the top or at the left."""
    pixels = np.random.default_rng(seed).integers(200, 256, (size[1], size[0], 3), np.uint8)
    pixels[np.s_[: size[1] // 3] if label == "top" else np.s_[:, : size[0] // 3]] = 20
    return Image.fromarray(pixels)


def write_photos(directory="photos", count=20, seed=0):
    formats = [("RGB", "jpg"), ("L", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "JPEG")]
    for label in "top", "left":
        Path(directory, label).mkdir(parents=True)
        for n in range(count):
            mode, suffix = formats[n % len(formats)]
            image = make_bar(label, (12 + 3 * n, 30 - n), seed + n).convert(mode)
            image.save(Path(directory, label, f"{n}.{suffix}"))
        for name in ".DS_Store", "Thumbs.db", "._0.jpg", "notes.txt":
            Path(directory, label, name).write_bytes(b"metadata")
    return directory


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def encode_gray(maximum, minimum=0, dtype=np.uint16):
    """Return a PNG file with two columns of `minimum` and two of `maximum`."""
    return encode_image(Image.fromarray(np.array([[minimum] * 2 + [maximum] * 2] * 2, dtype)))


def load(*contents, schema=Schema()):
    return load_images(contents, [f"file{n}" for n in range(len(contents))], schema)


def test_mixed_directory_trains_and_predicts_a_file_or_a_directory():
    run = train_small(write_photos(), epochs=20)
    assert sum(run.summary.splits.values()) == 40
    assert run.evaluate(write_photos("more", 5, 100)).error == 0
    make_bar("left", (300, 200)).save("one.webp")
    assert fwdfwd.load(run.path).predict("one.webp").tolist() == ["left"]
    rows = csv.DictReader(io.StringIO(run_command("predict", run.path, "more/top").stdout))
    actual = [(row["file"], row["prediction"]) for row in rows]
    assert actual[::4] == [("0.jpg", "top"), ("4.JPEG", "top")]


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_archive_and_its_cache_equal_the_directory(format, monkeypatch):
    monkeypatch.setattr(directories, "MIN_CACHED_BYTES", 0)
    archive = shutil.make_archive("packed", format, base_dir=write_photos(count=5))
    for schema in Schema(), Schema(), Schema(image_size=8):
        expected = read("photos", schema=schema).main.fingerprint
        assert read(archive, schema=schema).main.fingerprint == expected


@pytest.mark.parametrize(
    "names", [("training_set", "test_set"), ("seg_train/" * 2, "seg_test/" * 2)]
)
def test_split_aliases_and_sidecar_files(names):
    for name, count in zip(names, (4, 2), strict=True):
        for path in list(Path(write_photos(f"set/{name}", count)).glob("*/[0-9].*")):
            path.with_suffix(".txt").write_text("0 0.5 0.5 1 1")
            path.with_suffix(".xmp").write_text("")
    dataset = read("set")
    assert (dataset.train.kind, len(dataset.train), len(dataset.test)) == ("images", 8, 4)
    assert set(dataset.test.y) == {"left", "top"}
    assert dataset.excluded == {"files that are not images": 32, "hidden files and directories": 8}


def test_image_beside_class_directories_is_counted_or_kept():
    make_bar("top").save(Path(write_photos("set/test", 2), "loose.png"))
    write_photos("set/train", 2)
    assert read("set/test").excluded["files in no class"] == 1
    assert read("set", labelled=False).test.ids.tolist()[2] == "test/loose.png"
    unsupervised = read("set/test", schema=Schema(needs_labels=False))
    assert unsupervised.unlabelled.ids.tolist() == ["loose.png"]


def test_class_in_an_unsupported_format_is_rejected():
    Path(write_photos(count=2), "scans").mkdir()
    make_bar("top").save("photos/scans/0.tga")
    with pytest.raises(DataError, match=r"Class 'scans' has 0 usable .* scans/0\.tga"):
        read("photos")


def test_file_is_predicted_from_the_pixels_that_training_read():
    run = train_small(write_photos(), image_size=16)
    assert max(run.manifest.shape) <= 16
    rows = read("photos", schema=run.manifest.input_schema).main
    expected = run.scores(rows.x[3:4])
    np.testing.assert_allclose(run.scores(f"photos/{rows.ids[3]}"), expected, rtol=1e-6)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_small_jpeg_has_the_pixels_of_image_open(mode, options):
    data = encode_image(make_bar("top", (21, 13)).convert(mode), "JPEG", **options)
    expected = Image.open(io.BytesIO(data)).convert("L" if mode == "L" else "RGB")
    assert np.array_equal(load(data)[0][0], expected)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("resolution", [(2, 4, b"n/a"), (4, 1, b"\1")])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_exif_rotation_is_applied_even_beside_a_malformed_tag(format, resolution):
    tags = struct.pack("<HHHI4sHHI4s", 2, 0x112, 3, 1, b"\6", 0x11A, *resolution)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4)
    image = make_bar("top", (20, 10))
    expected = np.rot90(load(encode_image(image, format))[0][0], -1)
    assert np.array_equal(load(encode_image(image, format, exif=exif))[0][0], expected)


def test_default_schema_scales_from_65535_and_composites_on_white():
    transparent = encode_image(Image.new("RGBA", (4, 2)))
    x, _ = load(encode_gray(65535, 257 * 100), transparent, schema=Schema(image_shape=(2, 4)))
    assert x[:, 0].tolist() == [[100, 100, 255, 255], [255] * 4]


@pytest.mark.parametrize(
    ("minimum", "maximum", "expected"),
    [(0, 100, [0, 100]), (16, 4095, [1, 255]), (257, 65535, [1, 255]), (30000, 30200, [0, 200])],
)
def test_16_bit_range_is_inferred(minimum, maximum, expected):
    x, _ = load(encode_gray(maximum, minimum))
    assert x[0, 0, 1:3].tolist() == expected


def test_hot_pixel_does_not_set_the_16_bit_range():
    pixels = np.arange(64, dtype=np.uint16).reshape(8, 8) * 16
    pixels[0, 0] = 65535
    assert load(encode_image(Image.fromarray(pixels)))[1].pixel_maximum == 1023


def test_signed_16_bit_tiff_keeps_negative_values():
    pixels = np.array([[-1000, -1000, -900, -900]] * 2, np.int16)
    data = encode_image(Image.fromarray(pixels.view(np.uint16)), "TIFF", tiffinfo={339: 2})
    assert load(data)[0][0, 0].tolist() == [0, 0, 100, 100]
    with pytest.raises(DataError, match="32-bit"):
        load(encode_image(Image.fromarray(pixels.astype(np.int32)), "TIFF"))


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        ((4095, 0, np.uint16), (1028, 0, np.uint16), 64),
        ((4095, 0, np.uint16), (65535, 0, np.uint16), "16-bit values up to 65535"),
        ((4095, 0, np.uint16), (200, 0, np.uint8), "8 bits"),
        ((100, 0, np.uint16), (200, 0, np.uint8), 200),
        ((65535, 0, np.uint16), (200, 0, np.uint8), 200),
        ((65535, 0, np.uint16), (257, 0, np.uint16), 1),
        ((255, 0, np.uint8), (257 * 200, 0, np.uint16), 200),
        ((255, 0, np.uint8), (4095, 0, np.uint16), "16-bit values up to 4095"),
    ],
)
def test_file_is_read_on_the_training_scale_or_rejected(training, new, expected):
    _, schema = load(encode_gray(*training))
    if isinstance(expected, str):
        with pytest.raises(DataError, match=f"file0 has {expected}, but training images have"):
            load(encode_gray(*new), schema=schema)
    else:
        assert load(encode_gray(*new), schema=schema)[0].max() == expected


@pytest.mark.parametrize(
    ("colors", "background"), [(["black"], 255), (["white"], 0), (["black", "white"], 128)]
)
def test_background_contrasts_with_transparent_images(colors, background):
    icons = [Image.new("RGBA", (4, 4), color) for color in colors]
    for icon in icons:
        icon.putpixel((0, 0), (255, 255, 255, 0))
    x, schema = load(*map(encode_image, icons))
    assert schema.background == background
    assert (x[:, 0, 0] == background).all()


@pytest.mark.parametrize("kind", ["16-bit", "transparent"])
def test_inferred_pixel_scale_and_background_are_stored_with_the_run(kind):
    for n, label in enumerate(["top", "left"] * 20):
        gray = 255 - np.asarray(make_bar(label, (8, 8), n))[..., 0]
        icon = np.dstack([np.full_like(gray, 255), gray])
        Path("images", label).mkdir(parents=True, exist_ok=True)
        pixels = gray.astype(np.uint16) // 2 if kind == "16-bit" else icon
        Image.fromarray(pixels).save(f"images/{label}/{n}.png")
    run = fwdfwd.load(train_small("images", epochs=20).path)
    assert run.predict("images").tolist() == ["left"] * 20 + ["top"] * 20
    alone = run.scores("images/left/1.png")
    np.testing.assert_allclose(alone, run.scores("images")[:1], rtol=1e-5)


def test_png_with_large_metadata_is_read():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("history", "edit " * 500_000, zip=True)
    assert np.array_equal(
        load(encode_image(make_bar("top"), pnginfo=metadata))[0][0], make_bar("top")
    )


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_truncated_image_is_named(format):
    data = encode_image(make_bar("top"), format)
    Path(write_photos(count=5), "top/cut.png").write_bytes(data[:-60])
    with pytest.raises(DataError, match=r"top/cut\.png in .* damaged"):
        read("photos")


@pytest.mark.parametrize("side", [13_000, 2_000_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixel_limit_is_checked_from_the_header(side):
    data = encode_image(make_bar("top"))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(DataError, match=r"exceeds (the )?limit of .*pixels"):
        load(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_image_files_require_a_run_trained_on_pixels():
    make_bar("top").save("one.png")
    labels = ["top", "left"] * 20
    pixels = np.stack([make_bar(label, seed=n) for n, label in enumerate(labels)])
    run = train_small((pixels.transpose(0, 3, 1, 2), labels), epochs=20)
    assert run.predict("one.png").tolist() == ["top"]
    with pytest.raises(DataError, match="not trained on pixels"):
        train_small(make_blobs()).predict("one.png")


def test_cifar_batches_are_read_only_if_complete():
    pixels = np.random.default_rng(0).integers(256, size=(6, 3, 32, 32), dtype=np.uint8)
    records = np.column_stack([np.uint8([0, 3, 9, 1, 2, 3]), pixels.reshape(6, -1)])
    directory = Path("cifar-10-batches-bin")
    directory.mkdir()
    for name, record in zip(CIFAR_FILES, records, strict=True):
        (directory / name).write_bytes(record.tobytes())
    dataset = read(shutil.make_archive("cifar", "gztar", base_dir=directory))
    assert dataset.train.y.tolist() == ["airplane", "cat", "truck", "automobile", "bird"]
    assert np.array_equal(dataset.test.x[0], pixels[5].transpose(1, 2, 0))
    (directory / "test_batch.bin").write_bytes(records[5, :99].tobytes())
    with pytest.raises(DataError, match="truncated"):
        read(directory)
    (directory / "data_batch_2.bin").unlink()
    with pytest.raises(DataError, match=r"but CIFAR-10 has .*data_batch_2"):
        read(directory)
