"""Every active setting changes what a method learns."""

import pytest
import tomli_w
import torch
from helpers import (
    METHOD_NAMES,
    make_blobs,
    make_reviews,
    train_text,
)

import fwdfwd
from fwdfwd import nn
from fwdfwd.config.validation import get_active_values, resolve_settings


def make_doubled_class(base_class):
    class Doubled(base_class):
        def project(self, x):
            return 2 * super().project(x)

    return Doubled


# Another value for each setting. The test is parametrised over `method`.
ALTERNATIVE_VALUES = {
    "widths": [24, 23],
    "activation": "gelu",
    "normalisation": "length",
    "validation": 0.3,
    "scaling": "standardise",
    "gamma": 0.7,
    "components": 5,
    "select": 5,
    "noise": 0.3,
    "warp": 0.1,
    "shift": 0.3,
    "flip": True,
    "cutout": 0.5,
    "pooling": [1, 2],
    "shortcuts": True,
    "grid": 2,
    "scores": "linear",
    "time_steps": 5,
    "damping": 0.6,
    "readout_epochs": 3,
    "epochs": 2,
    "min_steps": 15,
    "batch_size": 20,
    "optimizer": "sgd",
    "learning_rate": [0.01, 0.02],
    "learning_rate_schedule": {"shape": "cosine"},
    "warmup_steps": 0,
    "initialisation": "fan-out",
    "initial_scale": 2,
    "weight_decay": 0.5,
    "smoothing": 0.2,
    "class_weight": {"0": 5},
    "goodness": lambda h: h.abs().mean(-1),
    "between": torch.round,
    "seed": 1,
    "precision": "bfloat16",
    "sharpness": "width",
    "order": "layerwise",
    "voters": "last",
    "label_learning_rate": 0.1,
    "adversarial": 0.3,
    "adversarial_doubt": 0.5,
    "dropout": 0.3,
    "label": "overlay",
    "label_strength": 2,
    "sparse_start": True,
    "negatives": "hard",
    "loss": "pairwise",
    "threshold": {"first": 0.2, "last": 0.9},
    "threshold_schedule": {"to": 2},
    "peer_normalisation": 0.1,
    "inference": "goodness",
    "readout_layers": "last",
    "readout_learning_rate": 0.1,
    "readout_weight_decay": 1,
    "blocks": [torch.nn.Linear(4, 8), torch.nn.Linear(8, 8)],
    "head": lambda example, class_count: torch.nn.Linear(example.shape[1], class_count),
}
ALTERNATIVE_VALUES_BY_CASE = {
    "blocks": {"voters": "all"},
    "ensemble": {"averaging": 0.5, "member_width": 8},
    "every-layer": {"layer": make_doubled_class(nn.LabelDense)},
    "conv": {"layer": make_doubled_class(nn.LabelConv)},
    "recurrent": {"layer": make_doubled_class(nn.RecurrentDense), "inference": "readout"},
    "unsupervised": {"layer": make_doubled_class(nn.Dense), "negatives": "hybrid"},
}
# These act on the batches before a method gets them, so a few methods are enough to test them.
BATCH_KEYS = {"validation", "gamma", "noise", "warp", "shift", "flip", "cutout", "class_weight"}
NGRAM_VALUES = {
    "vectors": "word2vec",
    "vocabulary": 30,
    "ngrams": 1,
    "subwords": 3,
    "weighting": "idf",
    "embedding_learning_rate": 0.1,
}
WORD2VEC_VALUES = {
    "vocabulary": 30,
    "dimensions": 7,
    "window": 1,
    "word2vec_epochs": 2,
    "gamma": 0.5,
}


@pytest.mark.parametrize(
    ("vectors", "alternatives"), [("learned", NGRAM_VALUES), ("word2vec", WORD2VEC_VALUES)]
)
def test_every_text_setting_changes_the_scores(vectors, alternatives):
    def compute_scores(**overrides):
        run = train_text(**{"vectors": vectors, "epochs": 2, **overrides})
        return run.scores(make_reviews(9, seed=1)[0]).tolist()

    baseline = compute_scores()
    assert compute_scores() == baseline
    assert [
        key for key, value in alternatives.items() if compute_scores(**{key: value}) == baseline
    ] == []


@pytest.mark.filterwarnings("ignore:.*bfloat16")
@pytest.mark.parametrize("name", [*METHOD_NAMES, "conv"])
def test_every_setting_changes_the_scores(name, tmp_path, short_readout):
    values = {"method": "every-layer", "layer": "conv"} if name == "conv" else {"method": name}
    values |= {"learning_rate": 0.01}
    values |= {"adversarial": 0.1, "adversarial_doubt": 1.0} if name == "every-layer" else {}
    values |= {"readout_epochs": 1} if name == "unsupervised" else {}
    values |= {"widths": [24, 24], "epochs": 1, "batch_size": 8, "precision": "float32"}
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(tomli_w.dumps(values))

    def compute_scores(**overrides):
        run = fwdfwd.train(make_blobs(120), recipe=recipe, device="cpu", **overrides)
        return [
            run.scores(make_blobs(9)[0], inference=mode).tolist()
            for mode in [None, *run.model.network.modes]
        ]

    keys = get_active_values(resolve_settings(values)).keys() - {"method", "channel_axis"}
    keys -= {"test_every_epoch"}  # It changes only what is recorded.
    keys -= {"bins", "keep_best"}  # They need other data, as `test_ensemble.py` has.
    keys -= {"layer", "precision"} if name == "ensemble" else set()  # Each has one value there.
    keys -= {"order"} if name == "recurrent" else set()  # It has only one value there.
    keys -= set() if name in ("every-layer", "unsupervised", "blocks") else BATCH_KEYS
    baseline = compute_scores()
    alternatives = (
        {"layer": make_doubled_class(nn.Dense)}
        | ALTERNATIVE_VALUES
        | ALTERNATIVE_VALUES_BY_CASE.get(name, {})
    )
    assert compute_scores() == baseline
    assert [
        key for key in sorted(keys) if compute_scores(**{key: alternatives[key]}) == baseline
    ] == []
