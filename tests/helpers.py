"""Generated data, and small models, that many test modules use."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fwdfwd
from fwdfwd import recipes
from fwdfwd.cli.commands import app
from fwdfwd.config.validation import resolve_settings
from fwdfwd.data.batches import Batch
from fwdfwd.methods import BUILT_IN
from fwdfwd.methods.step_state import Progress
from fwdfwd.tasks import create_task
from fwdfwd.training.setup import build_method, build_model, get_model_spec

METHOD_NAMES = list(BUILT_IN)
# Every method that keeps gradients within a layer, by the settings that choose it.
LOCAL_METHOD_CASES = {
    "every-layer": {"method": "every-layer"},
    "two-pass": {"method": "two-pass"},
    "recurrent": {"method": "recurrent"},
    "blocks": {"method": "blocks"},
    "hybrid": {"method": "unsupervised", "negatives": "hybrid"},
    "self-contrast": {"method": "unsupervised", "negatives": "self-contrast"},
    **{
        f"conv {scores}": {"method": "every-layer", "layer": "conv", "scores": scores}
        for scores in ("label", "linear", "channels")
    },
}
SMALL_SETTINGS = {"widths": [32, 32], "epochs": 2, "batch_size": 32, "precision": "float32"}
SMALL_LANGUAGE_SETTINGS = {
    "recipe": "lm",
    "widths": [16, 16, 16],
    "context_length": 16,
    "ngram_rows": 256,
    "epochs": 2,
    "epoch_tokens": 1000,
    "batch_size": 8,
    "precision": "float32",
    "device": "cpu",
}
CLASSIFIER_RECIPES = [name for name in recipes.NAMES if "corpus" not in recipes.load_recipe(name)]


def make_blobs(rows=300, shape=(4, 4), classes=3, seed=0):
    """Well-separated classes. Other seeds give other rows of the same classes."""
    centres = np.random.default_rng(99).normal(size=(classes, *shape)) * 2
    y = np.arange(rows) % classes
    x = centres[y] + np.random.default_rng(seed).normal(size=(rows, *shape)) * 0.5
    return x.astype(np.float32), y


def make_stripes(rows=240, shape=(8, 8), seed=0):
    """Horizontal, vertical or diagonal lines at random offsets. No one pixel gives the class."""
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 3
    down, across = np.mgrid[: shape[0], : shape[1]]
    waves = np.stack([down, across, down + across])[y] + rng.integers(4, size=(rows, 1, 1))
    x = (waves % 4 < 2).reshape(rows, *shape[:2], *[1] * len(shape[2:]))
    return (x + rng.normal(size=(rows, *shape)) * 0.2).astype(np.float32), y


def make_reviews(rows=120, seed=0, classes=("neg", "pos")):
    """Texts of filler and a few words that belong to one class. Other seeds give other texts."""
    rng = np.random.default_rng(seed)
    texts = []
    for row in range(rows):
        keywords = [f"{classes[row % len(classes)]}{n}word" for n in rng.integers(6, size=4)]
        filler = [f"film{n}" for n in rng.integers(30, size=rng.integers(2, 9))]
        texts.append(" ".join(rng.permutation(keywords + filler)).capitalize() + ".")
    return texts, [classes[row % len(classes)] for row in range(rows)]


def make_corpus(line_count=300, seed=0):
    """Lines of one to six random words. A word's first letter determines its others."""
    rng = np.random.default_rng(seed)
    words = ["alpha", "bravo", "delta", "écho", "golf", "кило", "零一"]
    lines = (" ".join(rng.choice(words, rng.integers(1, 7))) for _ in range(line_count))
    return "".join(f"{line}.\n" for line in lines)


def train_language_model(data=None, **changes):
    data = [make_corpus()] if data is None else data
    return fwdfwd.train(data, **SMALL_LANGUAGE_SETTINGS | changes)


def train_text(data=None, **changes):
    return fwdfwd.train(make_reviews() if data is None else data, **{"device": "cpu", **changes})


def train_small(data=None, **changes):
    return fwdfwd.train(
        make_blobs() if data is None else data, **{"device": "cpu", **SMALL_SETTINGS, **changes}
    )


def train_until_step(step, train, *arguments, **options):
    """Call `train`, interrupt it after step number `step`, and return the run's directory."""

    def interrupt(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(*arguments, out="interrupted", on_step=interrupt, **options)
    return "interrupted"


def copy_state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def states_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def make_method(method, classes=3, **values):
    """Build a method for the rows of `make_batch`, which it may treat as 3×4 images."""
    defaults = {"method": method, "widths": [16, 16, 16], "warmup_steps": 0}
    settings = resolve_settings(defaults | values)
    model = build_model(settings, (3, 4), create_task(range(classes)))
    return build_method(settings, model.network, get_model_spec(settings, model))


def make_batch(seed=0, rows=24, inputs=12, classes=3):
    x, y = make_blobs(rows, (inputs,), classes, seed)
    return Batch(torch.from_numpy(x) / 2, torch.from_numpy(y))


def run_steps(method, steps, step_count=None):
    """Take the `steps` of a run of `step_count` steps, and return the losses of each."""
    step_count = step_count or len(steps)
    return [method.run_step(make_batch(step), Progress(step, step_count)) for step in steps]


def run_command(*arguments):
    return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)


def run_python(*arguments, env=None, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | (env or {}),
        **options,
    )
