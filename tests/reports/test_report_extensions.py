"""Reports on custom methods and blocks."""

from pathlib import Path

import pytest
import torch
from helpers import run_command, train_small
from report_helpers import read_card_titles, read_figure_texts, render_texts_only, save_noisy_data
from torch import nn

import fwdfwd
from fwdfwd import figures
from fwdfwd.methods import Method, Settings, build_dense_layers
from fwdfwd.nn import components
from fwdfwd.nn.networks import ReadoutNetwork
from fwdfwd.reports import inspection

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMON_CARDS = {"Learning curve", "Losses", "Confusion matrix", "Worst mistakes"}
HEAD_CARDS = {"Learning curve by layer", "Error by layer", "Score", "Positive and negative samples"}
WEIGHT_CARDS = {"Weights", "Weight ranges"}


@pytest.fixture(autouse=True)
def _use_empty_registry(monkeypatch):
    monkeypatch.setattr(components, "_custom", {})


@pytest.fixture(autouse=True)
def _skip_drawing(monkeypatch):
    monkeypatch.setattr("fwdfwd.reports.page.render_figure", render_texts_only)


class MaximiseVariance(Method):
    """Returns one loss for each layer, which is negative."""

    settings_class = Settings

    @classmethod
    def build_network(cls, settings, spec):
        return ReadoutNetwork(build_dense_layers(settings, spec.input_size), spec.output_size)

    @torch.enable_grad()
    def train_step(self, batch, state):
        losses = [-outputs.var(0).mean() for outputs in self.network.activities(batch.inputs)]
        for loss, optimizer in zip(losses, self.optimizers, strict=True):
            gradients = torch.autograd.grad(loss, optimizer.targets)
            optimizer.apply_gradients(gradients, state.factors["learning_rate"])
        return torch.stack(losses).detach()


def make_conv_blocks():
    return [
        nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        nn.MaxPool2d(2),
        nn.Sequential(nn.Conv2d(4, 8, 2), nn.ReLU()),
    ]


def make_transformer_blocks():
    return [nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(2)]


def make_parameter_free_blocks():
    return [nn.Tanh(), torch.sign]


def train_blocks(shape, blocks, **overrides):
    return fwdfwd.train(save_noisy_data(shape), blocks=blocks, epochs=2, device="cpu", **overrides)


@pytest.mark.parametrize(
    ("shape", "blocks", "method", "extra_cards"),
    [
        ((1, 6, 6), make_conv_blocks, "blocks", HEAD_CARDS | WEIGHT_CARDS),
        ((5, 8), make_transformer_blocks, "blocks", HEAD_CARDS | WEIGHT_CARDS),
        ((6,), make_parameter_free_blocks, "blocks", HEAD_CARDS | {"Column importance"}),
        ((1, 6, 6), make_conv_blocks, "backprop", WEIGHT_CARDS),
    ],
)
def test_a_report_on_blocks_does_not_mention_goodness(shape, blocks, method, extra_cards):
    path = fwdfwd.report(train_blocks(shape, blocks(), method=method))
    assert read_card_titles(path) - {"Dead units"} == COMMON_CARDS | extra_cards
    texts = [path.read_text("utf-8"), *read_figure_texts(path)]
    assert not any("goodness" in text.lower() for text in texts)


def test_each_block_has_an_error_curve():
    run = train_blocks((1, 6, 6), make_conv_blocks)
    curves = [list(line.get_ydata()) for line in figures.layer_curves(run).axes[0].lines]
    assert curves == [[epoch.layer_errors[index] for epoch in run.history] for index in range(3)]


def test_a_sweep_of_a_plugin_method_has_a_report():
    plugin = "--plugin", EXAMPLES / "direct_feedback.py"
    settings = "--set", "method=DirectFeedback", "--set", "widths=8,8", "--set", "epochs=2"
    options = "--vary", "feedback_density=0.5,1", "--seeds", 1, "--jobs", 1, "--out", "s"
    assert run_command("sweep", save_noisy_data(), *plugin, *settings, *options).exit_code == 0
    components._custom.clear()  # As in a new process.
    assert "--plugin" in run_command("report", "s").stderr
    assert run_command("report", "s", *plugin).exit_code == 0
    titles = read_card_titles("s/report.html")
    assert titles >= COMMON_CARDS | WEIGHT_CARDS | {"Ranking", "Error by setting", "First layer"}
    assert not titles & {"Goodness", *HEAD_CARDS}
    assert {"feedback_density", "output"} <= read_figure_texts("s/report.html")


def test_a_custom_method_has_a_visible_loss_curve_for_each_layer():
    sweep = fwdfwd.sweep(
        save_noisy_data((6,)), method=MaximiseVariance, widths=[8, 8], epochs=2, seeds=1, jobs=1
    )
    assert read_card_titles(fwdfwd.report(sweep)) >= COMMON_CARDS
    axes = figures.losses(sweep.folder(sweep.best.runs[0])).axes[0]
    assert [line.get_label() for line in axes.lines] == ["layer 1", "layer 2"]
    bottom, top = axes.get_ylim()
    assert all(bottom <= loss <= top for line in axes.lines for loss in line.get_ydata())


def test_the_method_is_built_only_for_figures_that_need_it(monkeypatch):
    calls = []
    build_method = inspection.build_method
    monkeypatch.setattr(inspection, "build_method", lambda *a: calls.append(a) or build_method(*a))
    subject = figures.Inspection(train_small(save_noisy_data()))
    for plot in figures.layer_curves, figures.confusion, figures.first_layer, figures.layer_errors:
        plot(subject)
    assert not calls
    for plot in figures.losses, figures.goodness:
        plot(subject)
    assert len(calls) == 1
