"""Sampling text from a language model, with a key-value cache."""

import codecs
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from fwdfwd.core import rng
from fwdfwd.data.corpus import normalize_text
from fwdfwd.data.preprocessing.tokenizers import UNKNOWN_TOKEN, Tokenizer
from fwdfwd.data.schema import format_names
from fwdfwd.errors import SettingsError
from fwdfwd.model.language_model import LanguageModel
from fwdfwd.nn.language import LayerCache, TokenNetwork

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    """The options of generation.

    Attributes:
        length: The number of tokens to generate.
        temperature: Divides the logits. At 0, the most probable token is always taken.
        top_k: Only this many of the most probable tokens are candidates. None allows all.
        seed: It determines the text. With None, each call gives another.
        block_count: Only this many of the first blocks run, which is faster. None runs all.
    """

    length: int = 500
    temperature: float = 0.8
    top_k: int | None = None
    seed: int | None = None
    block_count: int | None = None

    def __post_init__(self) -> None:
        for name, minimum in ("length", 0), ("top_k", 1), ("block_count", 1):
            value = getattr(self, name)
            is_default = value is None and name != "length"
            if not (is_default or (isinstance(value, Integral) and int(value) >= minimum)):
                raise SettingsError(f"{name} must be an integer from {minimum} up, got {value!r}.")
        if not 0 <= self.temperature < math.inf:
            raise SettingsError(f"temperature must be finite, from 0 up, got {self.temperature}.")


def continue_text(model: LanguageModel, prompt: str, sampling: Sampling) -> Iterator[str]:
    """Validate a request, and return an iterator over the pieces of text that follow `prompt`."""
    if not isinstance(prompt, str):
        raise SettingsError(f"prompt must be a string, got {type(prompt).__name__}.")
    voters = _select_voters(model, sampling.block_count)
    tokens = _sample_tokens(model, _encode_prompt(model.encoder, prompt), voters, sampling)
    return codecs.iterdecode(map(model.encoder.token_bytes.__getitem__, tokens), "utf-8", "replace")


def _select_voters(model: LanguageModel, block_count: int | None) -> list[int]:
    """Return the run's voters among the first `block_count` layers, and the last of those."""
    network = model.network
    depth = len(network.layers)
    if block_count in (None, depth):
        return network.get_voting_layers()
    assert block_count
    if block_count > depth:
        raise SettingsError(f"block_count is {block_count}, but the network has {depth} blocks.")
    if network.inference == "readout":
        raise SettingsError(f"Under backprop only block {depth} predicts, so all must run.")
    voters = [index for index in network.get_voting_layers() if index < block_count - 1]
    return [*voters, block_count - 1]


def _encode_prompt(tokenizer: Tokenizer, prompt: str) -> Tensor:
    """Return tokens (1, positions). Without a prompt, the text starts as after a line's end."""
    text = normalize_text(prompt).decode()
    tokens = tokenizer.encode_text(text or "\n")
    if unknown_indices := np.flatnonzero(tokens == UNKNOWN_TOKEN).tolist():
        if text:  # Only a tokenizer of characters has unknown ones.
            names = format_names(sorted({text[index] for index in unknown_indices}), 10)
            log.info("The model ignores these characters, which it was not trained on: %s.", names)
        tokens = tokens[tokens != UNKNOWN_TOKEN]
    if not len(tokens):
        tokens = np.maximum(tokenizer.encode_text("\n"), UNKNOWN_TOKEN + 1)
    return torch.from_numpy(tokens.astype(np.int64))[None]


@torch.inference_mode()
def _sample_tokens(
    model: LanguageModel, tokens: Tensor, voters: list[int], sampling: Sampling
) -> Iterator[int]:
    network = model.network
    assert isinstance(network, TokenNetwork)
    caches = [LayerCache() for _ in range(voters[-1] + 1)]
    seed = None if sampling.seed is None else rng.derive_seed(sampling.seed, "generation")
    generator = np.random.default_rng(seed)
    scale = model.calibration.scales[network.inference]
    # The matches, and then each block's n-grams and attention, reach back by less than this.
    tokens = tokens[:, -(1 + len(caches)) * (model.context_length + 20) :].to(model.device)
    for _ in range(sampling.length):
        logits = scale * network.score_next_token(tokens, caches, voters)[0].cpu().numpy()
        token = _draw_token(logits.astype(np.float64), sampling, generator)
        yield token
        tokens = tokens.new_full((1, 1), token)


def _draw_token(logits: np.ndarray, sampling: Sampling, generator: np.random.Generator) -> int:
    """The largest sum of a logit and Gumbel noise is a sample of their softmax."""
    logits[UNKNOWN_TOKEN] = -np.inf
    if sampling.top_k and sampling.top_k < len(logits):
        logits[np.argpartition(logits, -sampling.top_k)[: -sampling.top_k]] = -np.inf
    return int((logits + sampling.temperature * generator.gumbel(size=len(logits))).argmax())
