"""The encoders of a corpus, which map text to token indices and back."""

import io
import sys
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.corpus import iterate_text, sample_corpus
from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.mapped import concatenate_stream
from fwdfwd.data.preprocessing.encoder import Encoder
from fwdfwd.errors import DataError

UNKNOWN_TOKEN = 0
MAX_FITTED_BYTES = 16 << 20  # Sub-words are learned from a sample of a larger corpus.
SENTENCE_LENGTH = 1000  # In characters. SentencePiece skips longer inputs than 4,192 bytes.


class Tokenizer(Encoder):
    """A vocabulary of `size` tokens, whose fitted state is the vector `table`."""

    table: Tensor
    table_dtype: torch.dtype

    def __init__(self, size: int, table_length: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("table", torch.empty(table_length, dtype=self.table_dtype))

    @classmethod
    def fit(cls, corpus: Array, max_size: int) -> Self:
        """Return a tokenizer for `corpus`, with at most `max_size` tokens."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, len(self.table)

    @property
    def output_size(self) -> int:
        return 1

    def check_split(self, split: Split, name: str) -> None:
        split.require_form("running text", name)

    def encode_text(self, text: str) -> Array:
        """Return the indices of the tokens of `text`, of shape (tokens,)."""
        raise NotImplementedError

    def encode_corpus(self, corpus: Array) -> Array:
        """Like `encode_text`, in the smallest integer dtype. A large result is on disk."""
        dtype = np.min_scalar_type(self.size - 1)
        texts = chain([""], iterate_text(corpus))
        return concatenate_stream(self.encode_text(text).astype(dtype) for text in texts)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The UTF-8 of each token, which may be part of a character. `UNKNOWN_TOKEN` has none."""
        return [b"", *self._iterate_token_bytes()]

    def _iterate_token_bytes(self) -> Iterator[bytes]:
        raise NotImplementedError


class CharacterTokenizer(Tokenizer):
    """`table` has the code points of tokens 1 and up. Any other character is `UNKNOWN_TOKEN`."""

    table_dtype = torch.int32

    @classmethod
    def fit(cls, corpus: Array, max_size: int) -> Self:
        counts = np.zeros(sys.maxunicode + 1, np.int64)
        for text in iterate_text(corpus):
            counts += np.bincount(_get_code_points(text), minlength=len(counts))
        present = np.flatnonzero(counts)
        code_points = present[np.argsort(-counts[present], kind="stable")][: max_size - 1]
        tokenizer = cls(1 + len(code_points), len(code_points))
        tokenizer.table.copy_(torch.from_numpy(code_points))
        return tokenizer

    def encode_text(self, text: str) -> Array:
        return self._indices_by_code_point[_get_code_points(text)]

    @cached_property
    def _indices_by_code_point(self) -> Array:
        indices = np.full(sys.maxunicode + 1, UNKNOWN_TOKEN, np.int32)
        indices[self.table.numpy()] = np.arange(1, self.size)
        return indices

    def _iterate_token_bytes(self) -> Iterator[bytes]:
        return (chr(code_point).encode() for code_point in self.table.tolist())


class SubwordTokenizer(Tokenizer):
    """`table` is a SentencePiece byte-pair model. It spells an unseen character by its bytes."""

    table_dtype = torch.uint8

    @classmethod
    def fit(cls, corpus: Array, max_size: int) -> Self:
        import sentencepiece

        sentences = (
            text[start : start + SENTENCE_LENGTH]
            for text in iterate_text(sample_corpus(corpus, MAX_FITTED_BYTES))
            for start in range(0, len(text), SENTENCE_LENGTH)
        )
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=sentences,
                model_writer=model,
                model_type="bpe",
                vocab_size=max_size,
                hard_vocab_limit=False,
                byte_fallback=True,
                normalization_rule_name="identity",
                add_dummy_prefix=False,
                remove_extra_whitespaces=False,
                allow_whitespace_only_pieces=True,
                unk_id=UNKNOWN_TOKEN,
                bos_id=-1,
                eos_id=-1,
                minloglevel=2,
            )
        except RuntimeError as error:
            raise DataError(
                f"Cannot learn {max_size:,} sub-words, which must include 256 bytes and the text's "
                "common characters. Raise vocabulary, or set tokenizer=characters."
            ) from error
        serialized = bytearray(model.getvalue())
        tokenizer = cls(len(_load_processor(bytes(serialized))), len(serialized))
        tokenizer.table.copy_(torch.frombuffer(serialized, dtype=torch.uint8))
        return tokenizer

    def encode_text(self, text: str) -> Array:
        # Byte-pair merging is slower than linear in the length of its input.
        starts = range(0, len(text), 10 * SENTENCE_LENGTH)
        pieces = self._processor.encode([text[start : start + starts.step] for start in starts])
        return np.fromiter(chain.from_iterable(pieces), np.int32)

    @cached_property
    def _processor(self) -> Any:
        return _load_processor(self.table.numpy().tobytes())

    def _iterate_token_bytes(self) -> Iterator[bytes]:
        for index in range(1, self.size):
            piece = self._processor.id_to_piece(index)
            is_byte = self._processor.is_byte(index)  # It is written as <0x0A>.
            yield bytes.fromhex(piece[3:-1]) if is_byte else piece.replace("▁", " ").encode()


TOKENIZERS: dict[str, type[Tokenizer]] = {
    "characters": CharacterTokenizer,
    "subwords": SubwordTokenizer,
}


def _get_code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _load_processor(serialized_model: bytes) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=serialized_model)
