"""Compiled loops from characters to tokens, to n-grams, to indices in a vocabulary.

A token or an n-gram is a 64-bit hash, so no string is ever built. Stored vocabularies hold these
hashes: changing how they are computed would break every text run.
"""

import numpy as np
from numba.extending import register_jitable

from fwdfwd.kernels.jit import Array, compile_function

# Character classes. A symbol, or a character of a script written without spaces, is a token.
SPACE, LETTER, APOSTROPHE, SYMBOL, UNSPACED = range(5)

WORD_SEED = np.uint64(1)
SUBWORD_SEED = np.uint64(2)
BOUNDARY_CODE = np.uint32(32)


@register_jitable  # type: ignore[untyped-decorator]
def _update_hash(state: np.uint64, value: np.uint64) -> np.uint64:
    state = (state ^ value) * np.uint64(0x9E3779B97F4A7C15)
    return (state ^ (state >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


@compile_function
def find_tokens(
    codes: Array,
    character_classes: Array,
    text_stops: Array,
    hashes: Array,
    spans: Array,
    token_counts: Array,
) -> int:
    """Split texts into tokens, and return the total number of tokens.

    Args:
        codes: The code points of all texts, concatenated.
        character_classes: The class of every code point, such as `LETTER`.
        text_stops: The end of each text in `codes`, with shape (texts,).
        hashes: An output: each token's hash, with shape (capacity,).
        spans: An output: each token's start and stop in `codes`, with shape (capacity, 2).
        token_counts: An output: the number of tokens in each text, with shape (texts,).
    """
    position = 0
    total_count = 0
    for text in range(len(text_stops)):
        text_stop = text_stops[text]
        first_token = total_count
        while position < text_stop:
            start = position
            first_class = character_classes[codes[position]]
            state = _update_hash(WORD_SEED, np.uint64(codes[position]))
            position += 1
            if first_class in (SPACE, APOSTROPHE):
                continue
            while first_class == LETTER and position < text_stop:
                current_class = character_classes[codes[position]]
                is_inner_apostrophe = (
                    current_class == APOSTROPHE
                    and position + 1 < text_stop
                    and character_classes[codes[position + 1]] == LETTER
                )
                if current_class != LETTER and not is_inner_apostrophe:
                    break
                state = _update_hash(state, np.uint64(codes[position]))
                position += 1
            hashes[total_count] = state
            spans[total_count, 0] = start
            spans[total_count, 1] = position
            total_count += 1
        token_counts[text] = total_count - first_token
    return total_count


@compile_function
def find_terms(
    codes: Array,
    character_classes: Array,
    hashes: Array,
    spans: Array,
    token_counts: Array,
    max_ngram_size: int,
    subword_size: int,
    terms: Array,
    term_counts: Array,
) -> int:
    """Find each text's distinct n-grams and subwords, and return their total number.

    Args:
        codes: As passed to `find_tokens`.
        character_classes: As passed to `find_tokens`.
        hashes: From `find_tokens`.
        spans: From `find_tokens`.
        token_counts: From `find_tokens`.
        max_ngram_size: The most tokens in a term. An unspaced script gets one more.
        subword_size: The characters in a subword, counting a word's two boundaries, or 0 for none.
        terms: An output: each term's hash, with shape (capacity,).
        term_counts: An output: the number of terms in each text, with shape (texts,).
    """
    token_start = 0
    total_count = 0
    for text in range(len(token_counts)):
        token_stop = token_start + token_counts[text]
        first_term = total_count
        for token in range(token_start, token_stop):
            state = hashes[token]
            is_unspaced = True
            for size in range(1, min(max_ngram_size + 1, token_stop - token) + 1):
                is_unspaced &= character_classes[codes[spans[token + size - 1, 0]]] == UNSPACED
                if size > 1:
                    state = _update_hash(_update_hash(state, WORD_SEED), hashes[token + size - 1])
                if size <= max_ngram_size or is_unspaced:
                    terms[total_count] = state
                    total_count += 1
            start = spans[token, 0]
            stop = spans[token, 1]
            if subword_size and stop - start + 2 > subword_size:
                for subword_start in range(start - 1, stop + 2 - subword_size):
                    state = SUBWORD_SEED
                    for position in range(subword_start, subword_start + subword_size):
                        code = codes[position] if start <= position < stop else BOUNDARY_CODE
                        state = _update_hash(state, np.uint64(code))
                    terms[total_count] = state
                    total_count += 1
        term_counts[text] = _remove_duplicates(terms[first_term:total_count])
        token_start = token_stop
        total_count = first_term + term_counts[text]
    return total_count


@register_jitable  # type: ignore[untyped-decorator]
def _remove_duplicates(terms: Array) -> int:
    """Move the distinct terms to the front, through a hash table, and return their number."""
    bit_count = 4
    while 1 << bit_count < 3 * len(terms):
        bit_count += 1
    table = np.zeros(1 << bit_count, np.uint64)
    distinct_count = 0
    for term in terms:
        slot = np.int64(term >> np.uint64(64 - bit_count))
        while table[slot] and table[slot] != term:
            slot = (slot + 1) & (len(table) - 1)
        terms[distinct_count] = term
        distinct_count += table[slot] != term
        table[slot] = term
    return distinct_count


@compile_function
def find_term_indices(
    vocabulary: Array, bucket_starts: Array, prefix_bits: int, terms: Array, indices: Array
) -> None:
    """Look up terms. Hashes are uniform, so this takes a step or two, and `searchsorted` twenty.

    Args:
        vocabulary: Sorted hashes.
        bucket_starts: For each prefix, the first index in `vocabulary` with that prefix or more.
        prefix_bits: The number of leading bits in a prefix.
        terms: The hashes to look up.
        indices: An output: each term's index in `vocabulary`, or −1.
    """
    for i in range(len(terms)):  # A separate loop lets the cache misses overlap.
        indices[i] = bucket_starts[terms[i] >> np.uint64(64 - prefix_bits)]
    for i in range(len(terms)):
        index = indices[i]
        while index < len(vocabulary) and vocabulary[index] < terms[i]:
            index += 1
        indices[i] = index if index < len(vocabulary) and vocabulary[index] == terms[i] else -1
