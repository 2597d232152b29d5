"""The layers and the networks of a language model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fwdfwd.nn.causal import BlockCache, CausalBlock
from fwdfwd.nn.layers import Layer
from fwdfwd.nn.networks import BackpropNetwork, EveryLayerNetwork, Network
from fwdfwd.nn.token_features import MATCH_LENGTHS, MatchFinder, NgramEmbedding, TokenHistory
from fwdfwd.nn.token_heads import MAX_EXACT_VOCABULARY, TokenHead

# Scaling the embedding gives it larger steps than the matrices, at one learning rate.
EMBEDDING_SCALE = 3.0
EMBEDDING_DEVIATION = 0.3
INDEX_COUNT = 3  # A layer's output starts with the token, and the two results of `MatchFinder`.


@dataclass
class LayerCache:
    """What the parts of a `TokenLayer` retain of earlier positions."""

    block: BlockCache = field(default_factory=BlockCache)
    ngrams: TokenHistory = field(default_factory=TokenHistory)
    matches: TokenHistory = field(default_factory=TokenHistory)


class TokenLayer(Layer):
    """Adds its own embeddings of the tokens to the previous layer's output, and applies a block.

    The first layer takes tokens, (rows, positions). Each layer's output has shape
    (rows, positions, INDEX_COUNT + width), and carries the indices that later layers embed.

    Args:
        block: The attention and the feed-forward layer.
        vocabulary_size: The number of tokens.
        context_length: The number of positions in which the first layer finds matches.
        ngrams: A further embedding, of the latest few tokens.
        head: Scores the next token. Under backprop, the network has the only one.
    """

    def __init__(
        self,
        block: CausalBlock,
        vocabulary_size: int,
        context_length: int,
        ngrams: NgramEmbedding | None,
        head: TokenHead | None,
    ) -> None:
        super().__init__()
        self.width = block.attention_input.in_features
        self.context_length = context_length
        self.match_finder = MatchFinder(context_length)
        self.embedding = _make_embedding(vocabulary_size, self.width)
        self.successor_embedding = _make_embedding(vocabulary_size, self.width)
        # A scale and an offset of the successor's vector, for each length of match.
        self.match_embedding = _make_embedding(1 + len(MATCH_LENGTHS), 2 * self.width)
        self.ngrams = ngrams
        self.block = block
        self.head = head

    @property
    def output_size(self) -> int:
        return self.context_length * self.width

    @property
    def multiply_count(self) -> int:
        return self.context_length * sum(map(torch.numel, self.get_hidden_weights()))

    def project(self, inputs: Tensor, cache: LayerCache | None = None) -> Tensor:
        """Compute the output for `inputs`, which follow the positions in `cache`, and update it."""
        cache = cache or LayerCache()
        is_first = inputs.ndim == 2
        if is_first:
            indices = torch.stack([inputs, *self.match_finder(inputs, cache.matches)], 2)
        else:
            indices = inputs[..., :INDEX_COUNT].detach().long()
        tokens, successors, length_numbers = indices.unbind(2)
        scales, offsets = self.match_embedding(length_numbers).chunk(2, 2)
        successor_vectors = self.successor_embedding(successors)
        stream = torch.addcmul(offsets, scales, successor_vectors, value=EMBEDDING_SCALE)
        stream = EMBEDDING_SCALE * (stream + self.embedding(tokens))
        if self.ngrams:
            stream = stream + self.ngrams(tokens, cache.ngrams)
        if not is_first:
            stream = stream + get_features(inputs)
        return torch.cat([indices.to(stream.dtype), self.block(stream, cache.block)], 2)

    def activate(self, preactivations: Tensor) -> Tensor:
        return preactivations

    def compute_scores(self, preactivations: Tensor) -> Tensor:
        assert self.head
        return self.head(get_features(preactivations))

    def compute_training_scores(
        self, preactivations: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert self.head
        return self.head.compute_training_scores(get_features(preactivations), targets)

    def get_hidden_weights(self) -> list[Tensor]:
        return [module.weight for module in self.block.children() if isinstance(module, nn.Linear)]

    def is_bias(self, name: str) -> bool:
        return name.endswith(("bias", "convolution"))

    def is_table(self, name: str) -> bool:
        return name == "ngrams.table"


class TokenNetwork(Network):
    """Maps tokens (rows, positions) to scores of the next, (rows, positions, vocabulary_size)."""

    supports_early_exit = False
    layers: Sequence[TokenLayer]

    def score_next_token(
        self, tokens: Tensor, caches: Sequence[LayerCache], voters: Sequence[int]
    ) -> Tensor:
        """Return logits for the token after the last, (rows, vocabulary_size).

        Args:
            tokens: Shape (rows, positions). They follow the positions in `caches`.
            caches: One for each layer that is to run. They are updated.
            voters: The indices of the layers whose logits are averaged, if layers have any.
        """
        raise NotImplementedError


class LocalTokenNetwork(TokenNetwork, EveryLayerNetwork):
    """Each layer has a head, and no gradient crosses layers."""

    def score_next_token(
        self, tokens: Tensor, caches: Sequence[LayerCache], voters: Sequence[int]
    ) -> Tensor:
        votes = []
        outputs = tokens
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=False)):
            outputs = layer.project(outputs, cache)
            if index in voters:
                votes.append(layer.compute_scores(outputs[:, -1]))
        return torch.stack(votes).mean(0)


class BackpropTokenNetwork(TokenNetwork, BackpropNetwork):
    """The last layer's output goes to the only head."""

    readout: TokenHead

    def apply_readout(self, outputs: Tensor) -> Tensor:
        return self.readout(get_features(outputs))

    def compute_training_scores(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            inputs = layer(inputs)
        return self.readout.compute_training_scores(get_features(inputs), targets)

    def score_next_token(
        self, tokens: Tensor, caches: Sequence[LayerCache], voters: Sequence[int]
    ) -> Tensor:
        outputs = tokens
        for layer, cache in zip(self.layers, caches, strict=True):
            outputs = layer.project(outputs, cache)
        return self.apply_readout(outputs[:, -1])


def get_features(outputs: Tensor) -> Tensor:
    """Return the `outputs` of a `TokenLayer` without their indices."""
    return outputs[..., INDEX_COUNT:]


def _make_embedding(row_count: int, width: int) -> nn.Embedding:
    embedding = nn.Embedding(row_count, width, sparse=row_count > MAX_EXACT_VOCABULARY)
    nn.init.normal_(embedding.weight, std=EMBEDDING_DEVIATION / EMBEDDING_SCALE)
    return embedding
