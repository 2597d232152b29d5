import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fwdfwd


class TimeFirstEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8)

    def forward(self, inputs):
        return self.encoder(inputs.transpose(0, 1)).transpose(0, 1)


class NormalisedEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.embedding = nn.Embedding(20, 8)

    def forward(self, tokens):
        return self.norm(self.embedding(tokens))


def test_attention_across_rows_is_rejected_unless_the_block_transposes_them():
    options = {"num_classes": 2, "example_input": torch.zeros(4, 5, 8)}
    with pytest.raises(fwdfwd.SettingsError, match="batch_first=True"):
        fwdfwd.nn.LocalSequential(nn.TransformerEncoderLayer(8, 2, 8), **options)
    model = fwdfwd.nn.LocalSequential(TimeFirstEncoder(), **options)
    assert model(options["example_input"]).shape == (4, 2)


def test_token_ids_reach_an_embedding_and_a_fixed_sampler_orders_the_predictions():
    tokens = torch.randint(20, (100, 4), generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(tokens, tokens[:, 0] % 2)
    run = fwdfwd.train(dataset, blocks=[NormalisedEmbedding()], epochs=1, device="cpu")
    assert run.settings.block_input == "indices"
    reversed_loader = DataLoader(dataset, 32, sampler=range(99, -1, -1))
    expected = run.predict_proba(dataset)[::-1]
    np.testing.assert_allclose(run.predict_proba(reversed_loader), expected, atol=1e-5)
