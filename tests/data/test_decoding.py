"""Text in any usual encoding is decoded, or rejected with the option that settles it."""

import pytest

from fwdfwd import DataError
from fwdfwd.data.readers.decoding import decode_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(("it’s a naïve café", name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *((text, "cp1252") for text in ("é", "it’s good", "€5", "£12.99,3", "20 °C", "Größe")),
        *((text, "cp1252") for text in ("São Paulo;Malmö", "crème brûlée", "año,niño", "")),
        ("x" * 250_000 + "\nэто очень хороший фильм", "cp1251"),
        ("это очень хороший фильм, мне понравилось", "iso8859-5"),
        ("この映画はとても面白かったです", "shift_jis"),
        ("这部电影非常好看，我很喜欢", "gbk"),
    ],
    ids=lambda value: value[-12:],
)
def test_usual_encodings_are_decoded(text, encoding):
    assert decode_text(text.encode(encoding), "t.csv") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Zażółć gęślą jaźń", "iso8859-2"),
        ("Příliš žluťoučký kůň", "cp1250"),
        ("Labas rytas, ačiū, žąsis šalė", "cp1257"),
    ],
)
def test_ambiguous_encoding_needs_the_option(text, encoding):
    with pytest.raises(DataError, match=r"ambiguous.*--encoding"):
        decode_text(text.encode(encoding), "t.csv")
    assert decode_text(text.encode(encoding), "t.csv", encoding) == text
    assert decode_text(text.encode(), "t.csv", encoding) == text


def test_invalid_byte_in_utf8_is_reported_with_its_line():
    with pytest.raises(DataError, match=r"Line 4 of t.csv is not valid utf-8"):
        decode_text("Zürich\n".encode() * 3 + b"caf\xe9", "t.csv")
