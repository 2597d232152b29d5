"""Heads that score the next token at each position."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.nn.layers import LabelDense

MAX_EXACT_VOCABULARY = 1024  # With more tokens, a step scores a sample of them.
SAMPLED_NEGATIVE_COUNT = 256
GOODNESS_SHARPNESS = 64.0


class TokenHead(nn.Module):
    """Maps features (..., width) to a logit for each token, (..., vocabulary_size)."""

    @property
    def token_vectors(self) -> Tensor:
        """The parameter with a row for each token."""
        raise NotImplementedError

    def score_vectors(self, features: Tensor, vectors: Tensor) -> Tensor:
        """Return logits (..., tokens), given some rows of `token_vectors`."""
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        return self.score_vectors(features, self.token_vectors)

    def compute_training_scores(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits, and each target's index among them.

        In a large vocabulary, only the batch's targets and a uniform sample of the other tokens
        are scored. The sample is weighted to stand for all of those others, so the softmax's
        denominator is unbiased, and the cost does not grow with the vocabulary.
        """
        vocabulary_size = len(self.token_vectors)
        if vocabulary_size <= MAX_EXACT_VOCABULARY:
            return self(features), targets
        positives, target_indices = targets.unique(return_inverse=True)
        negatives = torch.randint(vocabulary_size, [SAMPLED_NEGATIVE_COUNT], device=targets.device)
        log_weight = math.log(vocabulary_size / SAMPLED_NEGATIVE_COUNT)
        log_weights = torch.where(torch.isin(negatives, positives), -1e4, log_weight)
        vectors = F.embedding(torch.cat([positives, negatives]), self.token_vectors, sparse=True)
        logits = self.score_vectors(features, vectors)
        return logits + F.pad(log_weights, (len(positives), 0)), target_indices


class LinearTokenHead(TokenHead):
    """A linear classifier that starts at zero."""

    def __init__(self, width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(vocabulary_size, width))

    @property
    def token_vectors(self) -> Tensor:
        return self.weight

    def score_vectors(self, features: Tensor, vectors: Tensor) -> Tensor:
        return F.linear(features, vectors)


class GoodnessTokenHead(TokenHead):
    """Forward-Forward: a token's logit is the goodness of a layer that has it as a label input.

    The true token makes the positive sample, and every other token a negative one.
    """

    def __init__(self, width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.layer = LabelDense(width, width, vocabulary_size, normalise="none")
        nn.init.zeros_(self.layer.bias)  # Random biases would take most of a short run to unlearn.

    @property
    def token_vectors(self) -> Tensor:
        return self.layer.bias

    def score_vectors(self, features: Tensor, vectors: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            preactivations = self.layer.project(features.flatten(0, -2).to(vectors.dtype))
            goodness = self.layer.compute_label_goodness(preactivations, vectors)
        return GOODNESS_SHARPNESS * goodness.unflatten(0, features.shape[:-1])


TOKEN_HEADS = {"auto": LinearTokenHead, "linear": LinearTokenHead, "goodness": GoodnessTokenHead}
