"""Inputs of a language model's blocks that come from the latest few tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The hash and the lengths are part of the run format.
HASH_MODULUS = 2**31 - 1
HASH_BASE = 1_000_003
MATCH_LENGTHS = 1, 2, 3, 4, 6, 9


@dataclass
class TokenHistory:
    """The latest `tokens` (rows, positions) before those of a call, or None at a text's start."""

    tokens: Tensor | None = None

    def extend(self, tokens: Tensor, retained_count: int) -> Tensor:
        """Return the history followed by `tokens`, and retain its last `retained_count`."""
        joined = tokens if self.tokens is None else torch.cat([self.tokens, tokens], 1)
        self.tokens = joined[:, -retained_count:]
        return joined


class NgramHash(nn.Module):
    """Maps tokens (rows, positions) to hashes (rows, lengths, positions).

    Each is of the n-gram that ends at its position, for one n in `lengths`.
    """

    coefficients: Tensor

    def __init__(self, lengths: tuple[int, ...]) -> None:
        super().__init__()
        self.max_length = max(lengths)
        ages = torch.arange(self.max_length).flip(0)
        powers = torch.tensor([pow(HASH_BASE, 2 + age, HASH_MODULUS) for age in ages.tolist()])
        coefficients = powers * (ages < torch.tensor(lengths)[:, None])
        self.register_buffer("coefficients", coefficients[:, None], persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        ngrams = F.pad(tokens, (self.max_length - 1, 0)).unfold(1, self.max_length, 1)
        return (ngrams[:, None] * self.coefficients).sum(3) % HASH_MODULUS


class NgramEmbedding(nn.Module):
    """Looks up the last `order` tokens at each position, in a hash table that starts at zero.

    Args:
        order: The number of tokens in an n-gram.
        row_count: The number of vectors. N-grams with equal hashes share one.
        width: The length of a vector.
        dropout: The probability that training omits a position's vector, as if it were unseen.
    """

    def __init__(self, order: int, row_count: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.hash = NgramHash((order,))
        self.table = nn.Parameter(torch.zeros(row_count, width))

    def forward(self, tokens: Tensor, history: TokenHistory) -> Tensor:
        """Map `tokens` (rows, positions) to vectors, and add them to `history`."""
        hashes = self.hash(history.extend(tokens, self.hash.max_length))[:, 0, -tokens.shape[1] :]
        vectors = F.embedding(hashes % len(self.table), self.table, sparse=True)
        if vectors.requires_grad:  # The loss is a mean, and the table's step is a sum.
            vectors.register_hook(lambda gradient: gradient * tokens.numel())
        if self.training and self.dropout:
            vectors = vectors * (torch.rand_like(vectors[..., :1]) >= self.dropout)
        return vectors


class MatchFinder(nn.Module):
    """Finds where the latest tokens last occurred within `context_length`, and what followed.

    Attention can learn to copy a repeated name, but that usually takes two blocks that cooperate.
    """

    def __init__(self, context_length: int) -> None:
        super().__init__()
        self.context_length = context_length
        self.hash = NgramHash(MATCH_LENGTHS)

    def forward(self, tokens: Tensor, history: TokenHistory) -> tuple[Tensor, Tensor]:
        """Match `tokens` (rows, positions), and add them to `history`.

        Returns:
            The token that followed the longest match, and the number of that length in
            `MATCH_LENGTHS`, counted from 1. Both have the shape of `tokens`, and 0 for no match.
        """
        joined = history.extend(tokens, self.context_length + self.hash.max_length)
        hashes, positions = self.hash(joined).sort(stable=True)  # Equal ones stay in their order.
        is_match = (hashes.diff() == 0) & (positions.diff() < self.context_length)
        successors = torch.zeros_like(positions)
        successors.scatter_(2, positions[..., 1:], (positions[..., :-1] + 1) * is_match)
        successors = successors[..., -tokens.shape[1] :]
        length_numbers = (successors > 0).sum(1)  # A match implies one of each shorter length.
        longest = successors.gather(1, (length_numbers - 1).clamp_min(0)[:, None])[:, 0]
        return joined.gather(1, longest) * (longest > 0), length_numbers
