"""Tokenization into words, symbols, and the characters of scripts written without spaces."""

import html
import re
import unicodedata
from collections.abc import Iterable
from functools import cache

import numpy as np

from fwdfwd.data.dataset import Array
from fwdfwd.kernels import terms as kernels

# Words after a tag's name need an = among them, so that "price<value, but ads>film" is kept.
HTML_TAG = re.compile(r"</?[a-zA-Z][\w:-]*(?:\s[^<>=]*=[^<>]*|\s*/?)>")
# Thai, Lao, Tibetan and Myanmar; Khmer; kana; and the blocks of Chinese characters.
UNSPACED_RANGES = [
    (0xE00, 0x10A0),
    (0x1780, 0x1800),
    (0x3040, 0x3100),
    (0x3400, 0xA000),
    (0x20000, 0x40000),
]
VARIATION_SELECTORS = slice(0xFE00, 0xFE10)  # Invisible: ❤ and ❤️ are the same emoji.


def normalize_text(text: str) -> str:
    """Strip HTML, and apply NFKC normalization and case folding."""
    text = html.unescape(HTML_TAG.sub(" ", text)).replace("’", "'")
    return unicodedata.normalize("NFKC", text).casefold()


class Tokens:
    """The concatenated tokens of `texts`.

    Attributes:
        hashes: A uint64 hash of each token, of shape (counts.sum(),).
        counts: The number of tokens in each text, of shape (texts,).
    """

    def __init__(self, texts: Iterable[str]) -> None:
        normalized = [normalize_text(text) for text in texts]
        self._text = "".join(normalized)
        self._codes = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), np.uint32)
        self._kinds = _classify_code_points(max(8, int(self._codes.max(initial=0)).bit_length()))
        ends = np.cumsum([len(text) for text in normalized], dtype=np.int64)
        capacity = len(self._codes)
        hashes = np.empty(capacity, np.uint64)
        spans = np.empty((capacity, 2), np.int64)
        self.counts = np.empty_like(ends)
        count = kernels.find_tokens(self._codes, self._kinds, ends, hashes, spans, self.counts)
        self.hashes = hashes[:count]
        self._spans = spans[:count]

    def get_strings(self, indices: Array) -> list[str]:
        """Return the text of the tokens at `indices`."""
        return [self._text[start:stop] for start, stop in self._spans[indices].tolist()]

    def extract_terms(self, ngrams: int, subwords: int) -> tuple[Array, Array]:
        """Hash the distinct n-grams of each text.

        Args:
            ngrams: The maximum number of tokens in a term.
            subwords: The length of the character n-grams within words, or 0 for none.

        Returns:
            The concatenated hashes, and the number of them for each text.
        """
        capacity = (ngrams + 1) * len(self.hashes)  # The kernel checks no bounds.
        if subwords:
            capacity += len(self._codes) + 2 * len(self.hashes)
        terms = np.empty(capacity, np.uint64)
        counts = np.empty_like(self.counts)
        tokens = self._codes, self._kinds, self.hashes, self._spans, self.counts
        term_count = kernels.find_terms(*tokens, ngrams, subwords, terms, counts)
        return terms[:term_count].copy(), counts


@cache
def _classify_code_points(bit_count: int) -> Array:
    """Return the kernels' character kind for every code point below 2**bit_count."""
    kind_by_class = dict.fromkeys("LMN", kernels.LETTER) | dict.fromkeys("PS", kernels.SYMBOL)
    categories = map(unicodedata.category, map(chr, range(min(1 << bit_count, 0x110000))))
    kinds = np.array(
        [
            # Emoji newer than this Python's Unicode tables are unassigned (Cn) in them.
            kernels.SYMBOL if category == "Cn" else kind_by_class.get(category[0], kernels.SPACE)
            for category in categories
        ],
        np.uint8,
    )
    for start, stop in UNSPACED_RANGES:
        kinds[start:stop] = kernels.UNSPACED
    kinds[VARIATION_SELECTORS] = kernels.SPACE
    kinds[ord("'")] = kernels.APOSTROPHE
    return kinds
