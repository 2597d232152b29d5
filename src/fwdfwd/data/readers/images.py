"""Decode image files to thumbnails, infer a schema from them, and stack them into one array."""

import contextlib
import io
import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageStat, PngImagePlugin, UnidentifiedImageError

from fwdfwd.core.image_shape import ImageShape
from fwdfwd.data.dataset import Array, check_size
from fwdfwd.data.schema import IMAGE_SIZE, Schema
from fwdfwd.errors import DataError

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Detected from the content.
SUFFIXES = tuple(".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .pgm .ppm".split())  # noqa: SIM905
MAX_MEGAPIXELS = 150
OUTLIER_QUANTILES = (0.002, 0.998)  # A few hot pixels must not determine the 16-bit range.
# The header that libjpeg writes: JFIF, quantization tables, then height, width and channel count.
JFIF_HEADER = re.compile(
    rb"(?s)\xff\xd8\xff\xe0\0\x10JFIF.{10}(?:\xff\xdb\0C.{65})+\xff[\xc0\xc2]..\x08(.{4}[\1\3])"
)
# Editors write metadata chunks above Pillow's default limit. The limit on their total remains.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


class Thumbnail(NamedTuple):
    """Upright, opaque 8-bit pixels, with the statistics of the file that a schema depends on."""

    pixels: bytes
    size: tuple[int, int]  # Width and height.
    mode: str  # "L" or "RGB".
    value_range: Sequence[float] = ()  # Of a 16-bit file, without outlier pixels.
    brightness: float | None = None  # Of the visible pixels of a partly transparent file.


def is_image(name: str) -> bool:
    """Return whether a file name has the suffix of a supported image format."""
    return name.lower().endswith(SUFFIXES)


def load_images(
    contents: Sequence[bytes | Path], names: Sequence[str], schema: Schema
) -> tuple[Array, Schema]:
    """Decode files to a uint8 array (files, *image_shape), and return it with `infer_schema`'s
    result. `names` identify the files in errors."""
    thumbnails = [decode_image(*file, schema) for file in zip(contents, names, strict=True)]
    inferred = infer_schema(thumbnails, schema)
    if get_decoding_key(inferred) != get_decoding_key(schema):
        return load_images(contents, names, inferred)
    return stack_images(thumbnails, names, inferred), inferred


def get_decoding_key(schema: Schema) -> tuple[int, ...]:
    """Return the fields of `schema` that the result of `decode_image` depends on."""
    size = schema.image_size or IMAGE_SIZE
    return size, schema.pixel_minimum, schema.pixel_maximum, schema.background


def decode_image(content: bytes | Path, name: str, schema: Schema) -> Thumbnail:
    """Decode one file to at most `schema.image_size` pixels a side. Errors start with `name`."""
    size, minimum, maximum, background = get_decoding_key(schema)
    try:
        image = _open_image(content.read_bytes() if isinstance(content, Path) else content, size)
    except UnidentifiedImageError:
        raise DataError(f"{name} is empty, damaged or not {'/'.join(FORMATS)}.") from None
    except Exception as error:  # Pillow's parsers raise many types on corrupt input.
        raise DataError(f"{name} is a damaged or unsupported image: {error}") from None
    value_range: Sequence[float] = ()
    brightness = None
    if image.mode.startswith("I"):
        values = np.asarray(image, float)
        value_range = np.quantile(values, OUTLIER_QUANTILES, method="lower").tolist()
        values = (values - minimum) * 255 / (maximum - minimum)
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        if alpha.getbbox() and np.asarray(alpha).min() < 255:
            brightness = ImageStat.Stat(image.convert("L"), alpha).mean[0]
        image = Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image)
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    image.thumbnail((size, size))
    pixels = image.tobytes()
    if image.mode == "RGB" and pixels[::3] == pixels[1::3] == pixels[2::3]:
        return Thumbnail(pixels[::3], image.size, "L", value_range, brightness)
    return Thumbnail(pixels, image.size, image.mode, value_range, brightness)


def infer_schema(thumbnails: Sequence[Thumbnail], schema: Schema) -> Schema:
    """Return `schema` with the image fields of training `thumbnails`, unless it has them."""
    if schema.image_shape:
        return schema
    height = max(2, median_high(image.size[1] for image in thumbnails))
    width = max(2, median_high(image.size[0] for image in thumbnails))
    has_color = any(image.mode == "RGB" for image in thumbnails)
    if ranges := [image.value_range for image in thumbnails if image.value_range]:
        low, high = map(int, np.quantile(ranges, OUTLIER_QUANTILES, 0, method="lower").diagonal())
        minimum = 0 if 0 <= low <= high / 2 else low
        bit_count = max(8, (high - minimum).bit_length())
        schema = replace(schema, pixel_minimum=minimum, pixel_maximum=minimum + 2**bit_count - 1)
    levels = np.array([image.brightness for image in thumbnails if image.brightness is not None])
    return replace(
        schema,
        image_size=schema.image_size or IMAGE_SIZE,
        image_shape=(height, width, 3) if has_color else (height, width),
        bit_depths=tuple(sorted({16 if image.value_range else 8 for image in thumbnails})),
        background=min((255, 0, 128), key=lambda level: np.sum(abs(levels - level) < 32)),
    )


def stack_images(thumbnails: Sequence[Thumbnail], names: Sequence[str], schema: Schema) -> Array:
    """Resize `thumbnails` to a uint8 array (files, *image_shape). `names` are for errors."""
    shape = schema.image_shape
    check_size((len(thumbnails), *shape), 1, "The set of images")
    height, width, channels, is_planar = ImageShape.infer(
        shape, "last" if shape[-1] == 3 else "first"
    )
    mode = "RGB" if channels == 3 else "L"
    buffer = bytearray()
    for thumbnail, name in zip(thumbnails, names, strict=True):
        _check_range(thumbnail.value_range, name, schema)
        if thumbnail.size == (width, height) and thumbnail.mode == mode:
            buffer += thumbnail.pixels
        else:
            image = Image.frombytes(thumbnail.mode, thumbnail.size, thumbnail.pixels)
            buffer += image.convert(mode).resize((width, height)).tobytes()
    x = np.frombuffer(buffer, np.uint8).reshape(-1, height, width, channels)
    return np.ascontiguousarray(np.moveaxis(x, 3, 1) if is_planar else x).reshape(-1, *shape)


def infer_array_image_shape(x: Any) -> tuple[int, ...]:
    """Return the row shape of `x` if its rows are images with pixels from 0 to 255, else ()."""
    shape = x.shape[1:]
    if len(shape) != 2 and not (len(shape) == 3 and {shape[0], shape[2]} & {1, 3}):
        return ()
    sample = x[:: 1 + x.shape[0] // 1000]
    return shape if sample.min() >= 0 and 128 <= sample.max() <= 255 else ()


def _open_image(data: bytes, size: int) -> Image.Image:
    # `Image.open` costs more than decoding a small JPEG. Only an APP1 segment can rotate one.
    if (header := JFIF_HEADER.match(data)) and b"\xff\xe1" not in data:
        height, width, channels = struct.unpack(">HHB", header[1])
        mode = "RGB" if channels == 3 else "L"
        if 0 < height <= 2 * size and 0 < width <= 2 * size:
            return Image.frombytes(mode, (width, height), data, "jpeg", mode, "")
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_MEGAPIXELS * 10**6:
        raise ValueError(f"it exceeds the limit of {MAX_MEGAPIXELS} megapixels.")
    if image.mode == "F" or 32 in getattr(image, "tag_v2", {}).get(258, ()):  # BitsPerSample.
        raise ValueError("it has 32-bit pixels of unknown range. Convert it to 8 or 16 bits.")
    image.draft(None, (2 * size, 2 * size))  # A JPEG decodes faster at a reduced scale.
    image.load()
    with contextlib.suppress(Exception):  # Malformed tags fail to serialize after the rotation.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _check_range(value_range: Sequence[float], name: str, schema: Schema) -> None:
    minimum = schema.pixel_minimum
    maximum = schema.pixel_maximum
    if not value_range:
        is_valid = 8 in schema.bit_depths or (minimum == 0 and maximum in (255, 65535))
    elif schema.bit_depths == (8,):  # At most 12 bits would scale to a nearly black image.
        is_valid = value_range[1] == 0 or value_range[1] >= 4096
    else:
        is_valid = value_range[1] - minimum <= 8 * (maximum - minimum)
    if not is_valid:
        expected = "8 bits" if schema.bit_depths == (8,) else f"16-bit values up to {maximum}"
        actual = f"16-bit values up to {value_range[1]:.0f}" if value_range else "8 bits"
        raise DataError(f"{name} has {actual}, but training images have {expected}. Rescale it.")
