"""Causal blocks, and the networks of a language model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import copy_state
from hypothesis import given
from hypothesis import strategies as st

from fwdfwd.config.validation import resolve_settings
from fwdfwd.data.batches import Batch
from fwdfwd.methods import ModelSpec
from fwdfwd.methods.step_state import Progress
from fwdfwd.nn import token_heads
from fwdfwd.nn.causal import BlockCache, CausalBlock, SeriesEmbedding
from fwdfwd.nn.language import LayerCache
from fwdfwd.nn.token_features import MATCH_LENGTHS, MatchFinder, TokenHistory
from fwdfwd.tasks.language_modelling import LanguageModelling
from fwdfwd.training.setup import build_method, build_network

CONTEXT_LENGTH = 8
VARIANTS = [{}, {"head": "goodness"}, {"method": "backprop"}, {"ngram_rows": 0}]


def randomise(module):
    """Output matrices and tables start at zero, which would hide any dependence through them."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return module


def make_language_method(vocabulary_size=11, **overrides):
    values = {"method": "blocks", "blocks": "causal", "tokenizer": "characters", "vocabulary": 99}
    values |= {
        "widths": [8] * 3,
        "context_length": CONTEXT_LENGTH,
        "attention_span": 3,
        "precision": "float32",
    }
    settings = resolve_settings(values, {"warmup_steps": 0, "ngram_rows": 100} | overrides)
    spec = ModelSpec(1, LanguageModelling(vocabulary_size), (1,))
    return build_method(settings, randomise(build_network(settings, spec)), spec)


def make_tokens(length, vocabulary_size=11):
    return torch.randint(vocabulary_size, (2, length), generator=torch.Generator().manual_seed(1))


def take_step(method, tokens, step=1):
    before = copy_state(method.network)
    method.run_step(Batch(tokens[:, :-1], tokens[:, 1:]), Progress(step, 10))
    return {name: value - before[name] for name, value in method.network.state_dict().items()}


def compute_reference_block(block, inputs):
    """State the block plainly: absolute rotary positions, and a banded mask over all positions."""
    length, width = inputs.shape[1:]
    padded = F.pad(inputs, (0, 0, 2, 0))
    stream = inputs + block.convolution[0] * padded[:, :-2] + block.convolution[1] * padded[:, 1:-1]
    projections = block.attention_input(F.layer_norm(stream, [width]))
    queries, keys, values = projections.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    positions = torch.arange(length)
    angles = positions[:, None] * 1000 ** -torch.linspace(0, 1, width // 4)
    queries, keys = (torch.complex(*x.chunk(2, 3)) * (1j * angles).exp() for x in (queries, keys))
    logits = (queries @ keys.conj().mT).real / (width // 2) ** 0.5
    distances = positions[:, None] - positions
    weights = logits.masked_fill((distances < 0) | (distances >= CONTEXT_LENGTH), -torch.inf)
    attended = (weights.softmax(3) @ values).transpose(1, 2).flatten(2)
    stream = stream + block.attention_output(attended)
    activations = block.expansion(F.layer_norm(stream, [width])).relu().square()
    return F.layer_norm(stream + block.contraction(activations), [width])


@pytest.mark.parametrize("sizes", [[5], [8], [29], [1] * 29, [3, 1, 8, 17]], ids=str)
def test_block_equals_its_plain_statement_however_the_sequence_is_divided(sizes):
    block = randomise(CausalBlock(12, CONTEXT_LENGTH))
    inputs = torch.randn(2, sum(sizes), 12, generator=torch.Generator().manual_seed(0))
    cache = BlockCache()
    actual = torch.cat([block(part, cache) for part in inputs.split(sizes, 1)], 1)
    expected = compute_reference_block(block, inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = [
        torch.autograd.grad(y[..., 0].sum(), block.convolution) for y in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert cache.keys.shape[2] < CONTEXT_LENGTH


@pytest.mark.parametrize("overrides", VARIANTS, ids=str)
@torch.no_grad()
def test_no_position_sees_a_later_one(overrides):
    network = make_language_method(**overrides).network
    tokens = make_tokens(CONTEXT_LENGTH + 5)
    expected = network(tokens)
    for position in range(tokens.shape[1]):
        changed = tokens.clone()
        changed[:, position:] = (changed[:, position:] + 1) % 11
        actual = network(changed)
        assert torch.equal(actual[:, :position], expected[:, :position])
        assert not torch.allclose(actual[:, position], expected[:, position])


@pytest.mark.parametrize("overrides", VARIANTS, ids=str)
@torch.no_grad()
def test_cached_scores_equal_recomputed_ones_past_the_context_length(overrides):
    network = make_language_method(**overrides).network
    tokens = make_tokens(4 * CONTEXT_LENGTH)
    caches = [LayerCache() for _ in network.layers]
    parts = tokens.split([3] + [1] * (tokens.shape[1] - 3), 1)
    actual = torch.stack([network.score_next_token(part, caches, [2]) for part in parts], 1)
    torch.testing.assert_close(actual, network(tokens)[:, 2:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("overrides", VARIANTS, ids=str)
def test_a_block_learns_independently_of_later_ones_unless_by_backprop(overrides):
    tokens = make_tokens(CONTEXT_LENGTH + 1)
    expected = take_step(make_language_method(**overrides), tokens)
    method = make_language_method(**overrides)
    for parameter in method.network.layers[1:].parameters():
        parameter.data.neg_()
    actual = take_step(method, tokens)
    names = [name for name in expected if name.startswith("layers.0.")]
    assert all(expected[name].any() for name in names)
    is_independent = all(torch.equal(actual[name], expected[name]) for name in names)
    assert is_independent == (overrides.get("method") != "backprop")


def test_the_ngram_table_takes_a_plain_step_summed_over_positions():
    method = make_language_method(embedding_learning_rate=0.1 / 0.9**0.5)
    tokens = make_tokens(CONTEXT_LENGTH + 1)
    layer = copy.deepcopy(method.network.layers[0])
    table = layer.ngrams.table
    vectors = table[layer.ngrams.hash(tokens[:, :-1])[:, 0] % len(table)]
    layer.ngrams.forward = lambda *_: vectors
    scores = layer.compute_scores(layer(tokens[:, :-1]))
    F.cross_entropy(scores.mT, tokens[:, 1:], reduction="sum").backward()
    change = take_step(method, tokens)["layers.0.ngrams.table"]
    torch.testing.assert_close(change, -0.1 * table.grad, atol=1e-5, rtol=1e-4)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=60), st.integers(1, 30))
def test_a_match_is_the_latest_occurrence_of_the_longest_suffix(tokens, context_length):
    expected = []
    for end in range(1, len(tokens) + 1):
        matches = [
            (tokens[other], number)
            for number, length in enumerate(MATCH_LENGTHS, 1)
            for other in range(max(length, end + 1 - context_length), end)
            if tokens[other - length : other] == tokens[end - length : end]
        ]
        expected.append(list(matches[-1]) if matches else [0, 0])
    actual = MatchFinder(context_length)(torch.tensor([tokens]), TokenHistory())
    assert torch.cat(actual).T.tolist() == expected


@pytest.mark.parametrize("method_name", ["blocks", "backprop"])
def test_the_tables_are_cleared_before_each_pass_counted_from_the_end(method_name):
    cleared_steps = []
    for step in range(10):
        method = make_language_method(method=method_name, ngram_reset_steps=4)
        method.start_step(Progress(step, 10))
        if not any(layer.ngrams.table.any() for layer in method.network.layers):
            cleared_steps.append(step)
    assert cleared_steps == [2, 6]


@pytest.mark.parametrize("overrides", VARIANTS[:3], ids=str)
def test_a_step_touches_a_bounded_number_of_tokens_in_a_large_vocabulary(overrides):
    tokens = make_tokens(CONTEXT_LENGTH + 1, 20_000)
    changes = take_step(make_language_method(20_000, ngram_rows=64, **overrides), tokens)
    row_counts = [int(c.any(1).sum()) for c in changes.values() if len(c) == 20_000]
    assert len(row_counts) >= 4
    assert min(row_counts) > 0
    assert max(row_counts) <= tokens.numel() + token_heads.SAMPLED_NEGATIVE_COUNT


@torch.no_grad()
def test_sampled_scores_estimate_the_full_softmax_denominator():
    torch.manual_seed(0)
    head = randomise(token_heads.LinearTokenHead(4, 1500))
    features = torch.randn(600, 4)
    targets = torch.randint(1500, [600])
    exact = head(features)
    samples = [head.compute_training_scores(features, targets) for _ in range(100)]
    logits, indices = samples[0]
    torch.testing.assert_close(
        logits.gather(1, indices[:, None]), exact.gather(1, targets[:, None])
    )
    estimate = torch.stack([logits.exp().sum(1) for logits, _ in samples]).mean(0)
    torch.testing.assert_close(estimate, exact.exp().sum(1), rtol=0.05, atol=0)


@pytest.mark.parametrize(("step_count", "stride"), [(1, 1), (9, 1), (9, 3), (10, 3), (11, 3)])
def test_series_embedding_covers_every_step_and_ends_at_the_last(step_count, stride):
    series = torch.randn(1, step_count, 2, requires_grad=True)
    outputs = randomise(SeriesEmbedding(2, 4, stride))(series)
    assert outputs.shape == (1, -(-step_count // stride), 4)
    assert torch.autograd.grad(outputs.square().sum(), series, retain_graph=True)[0].all()
    earlier_gradient = torch.autograd.grad(outputs[:, :-1].sum(), series)[0]
    assert not earlier_gradient[:, -stride:].any()
