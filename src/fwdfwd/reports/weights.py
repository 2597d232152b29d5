"""Figures of a run's weights."""

from itertools import cycle

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from torch import Tensor

from fwdfwd.nn import LabelDense
from fwdfwd.reports.inspection import (
    Inspection,
    NotApplicable,
    Subject,
    get_first_dense_layer,
    get_label_input_mask,
    get_layer_weights,
    select_evenly_spaced,
)
from fwdfwd.reports.style import (
    BLUE,
    COLORS,
    DIVERGING_COLORMAP,
    RED,
    add_legend,
    create_figure,
    create_plot,
    use_report_style,
)

MAX_INPUTS = 800
MAX_UNITS = 200
LINE_STYLES = "-", "--", "-.", ":"


@use_report_style
def weight_histograms(run: Subject) -> Figure:
    """Plot a histogram of each layer's weights. The log scale shows the rare large ones."""
    layers = list(get_layer_weights(Inspection.from_subject(run).run).items())
    if not layers:
        raise NotApplicable("No layer has weights.")
    figure, axes = create_plot("weight", "share of the layer's weights (%)")
    for index, style in zip(select_evenly_spaced(len(layers), len(COLORS)), cycle(LINE_STYLES)):
        number, weights = layers[index]
        counts, edges = torch.histogram(weights.cpu(), 80)
        percentages = 100 * counts.numpy() / len(weights)
        label = f"layer {number}"
        axes.stairs(percentages, edges.numpy(), label=label, linestyle=style, linewidth=1.3)
    axes.set_yscale("log")
    add_legend(figure, axes)
    return figure


@use_report_style
def first_layer(run: Subject) -> Figure:
    """Plot the first layer's matrix and each input's RMS weight, with the label inputs marked.

    A `LabelDense` layer has no label inputs, so its label biases are drawn instead.
    """
    run = Inspection.from_subject(run).run
    layer = get_first_dense_layer(run)
    weight = layer.weight.detach().cpu()
    is_label = get_label_input_mask(run)
    x_label = "input"
    label_name = "label inputs"
    if layer.is_embedding:
        order = weight.square().sum(1).topk(min(len(weight), MAX_INPUTS // 4)).indices
        weight = weight[order]
        is_label = is_label[order]
        x_label = "term, by size of its weights"
    elif run.settings.components:
        x_label = "input (principal component)"
    if isinstance(layer, LabelDense):
        weight = torch.cat([weight, layer.bias.detach().cpu()])
        is_label = torch.cat([is_label, is_label.new_ones(len(layer.bias))])
        label_name = "label biases"

    figure = create_figure(3.8)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    figure.colorbar(_plot_matrix(top, weight, is_label), ax=top, label="weight", extend="both")
    rms = weight.square().mean(1).sqrt().numpy()
    label_indices = np.flatnonzero(is_label)
    data_indices = np.flatnonzero(~is_label)
    data_indices = data_indices[select_evenly_spaced(len(data_indices), 2 * MAX_INPUTS)]
    bottom.plot(data_indices, rms[data_indices], color=BLUE, linewidth=0.8, label="data inputs")
    margin = 0.02 * len(weight) + 0.5
    bottom.set(xlabel=x_label, ylabel="RMS weight", xlim=(-margin, len(weight) - 1 + margin))
    if len(label_indices):
        label_rms = rms[label_indices]
        bottom.plot(label_indices, label_rms, "D", color=RED, markersize=3, label=label_name)
        span = label_indices[0] - 0.5, label_indices[-1] + 0.5
        top.axvspan(*span, fill=False, color=RED, linewidth=1)
        add_legend(figure, bottom)
    bottom.set_ylim(0, 1.1 * rms.max() or 1)
    return figure


def _plot_matrix(axes: Axes, weight: Tensor, is_label: Tensor) -> AxesImage:
    """Draw a sample of `weight` (inputs, units). `is_label` (inputs,) marks the label's rows."""
    input_count, unit_count = weight.shape
    input_indices = select_evenly_spaced(input_count, MAX_INPUTS)
    sample = weight[input_indices][:, select_evenly_spaced(unit_count, MAX_UNITS)].T
    data_weights = sample[:, ~is_label[input_indices]]  # Label weights would dominate the scale.
    limit = float(np.quantile(data_weights.abs().numpy(), 0.995)) or 1.0
    extent = -0.5, input_count - 0.5, unit_count + 0.5, 0.5
    axes.set_ylabel("unit")
    return axes.imshow(
        sample.numpy(), DIVERGING_COLORMAP, aspect="auto", vmin=-limit, vmax=limit, extent=extent
    )
