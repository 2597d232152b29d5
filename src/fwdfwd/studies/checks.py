"""The comparisons behind the claims. Each takes its study's `Evidence` last, for `partial`.

Errors are test errors by the readout, as in the paper. A best cell is chosen on validation rows.
"""

from itertools import pairwise

from fwdfwd.reports.inspection import get_first_dense_layer, get_label_input_mask, summarise_weights
from fwdfwd.runs.run import Run
from fwdfwd.studies.evidence import (
    EPOCH_NOISE,
    Evidence,
    Finding,
    Sample,
    check_higher,
    check_lower,
    combine_verdicts,
    count_epochs,
    format_pair,
    get_errors,
    get_final_errors,
    get_selected_errors,
    judge_less,
)
from fwdfwd.sweeps.results import Cell, Spread, Verdict, sort_cells

FF = "Forward-Forward"
WORKING_FACTOR = 2  # An activation works if its error is under this many times ReLU's.


def check_error_gap(kind: str, margin: float, evidence: Evidence) -> Finding:
    """Forward-Forward's error is less than backprop's plus `margin` points."""
    local = get_selected_errors(evidence.get_best(f"{kind}, {FF}"))
    backprop = get_selected_errors(evidence.get_best(f"{kind}, backprop"))
    limit = [error + margin for error in backprop]
    return Finding(format_pair(local, backprop), judge_less(local, limit))


def check_slower_than_backprop(kind: str, evidence: Evidence) -> Finding:
    local = count_epochs(evidence.get_best(f"{kind}, {FF}"))
    backprop = count_epochs(evidence.get_best(f"{kind}, backprop"))
    return check_higher(local, backprop, EPOCH_NOISE)


def check_readout_beats_goodness(evidence: Evidence) -> Finding:
    cell = evidence.get_best(f"images, {FF}")
    return check_lower(get_final_errors(cell, "readout"), get_final_errors(cell, "goodness"))


def check_beats(grid: str, key: str, better: object, worse: object, evidence: Evidence) -> Finding:
    """The value `better` of the setting `key` gives a lower error than the value `worse`."""
    cells = (evidence.get_best(grid, **{key: value}) for value in (better, worse))
    return check_lower(*map(get_errors, cells))


def check_converges_later(grid: str, later: float, sooner: float, evidence: Evidence) -> Finding:
    """The threshold `later` takes more epochs to converge than the threshold `sooner`."""
    later_epochs = count_epochs(evidence.get_best(grid, threshold=later))
    sooner_epochs = count_epochs(evidence.get_best(grid, threshold=sooner))
    return check_higher(later_epochs, sooner_epochs, EPOCH_NOISE)


def check_schedule_beats(constant: float, evidence: Evidence) -> Finding:
    growing = evidence.get_best("growing k")
    fixed = evidence.get_best("constant k", threshold=constant)
    return check_lower(get_errors(growing), get_errors(fixed))


def check_most_activations_work(evidence: Evidence) -> Finding:
    cells = evidence.get_cells("unbounded", activation=("gelu", "elu", "selu"))
    cells += [evidence.get_best("bounded", activation=name) for name in ("tanh", "sigmoid")]
    verdicts = [judge_less(get_errors(cell), _get_working_limit(evidence)) for cell in cells]
    working_count = verdicts.count("holds")
    unclear_count = verdicts.count("within noise")
    verdict: Verdict = "does not hold"
    if 2 * (working_count + unclear_count) > len(cells):
        verdict = "holds" if 2 * working_count > len(cells) else "within noise"
    figures = f"{working_count} of {len(cells)}"
    return Finding(f"{figures}, and {unclear_count} unclear" if unclear_count else figures, verdict)


def check_fails_at_some_threshold(activation: str, evidence: Evidence) -> Finding:
    worst = sort_cells(evidence.get_cells("bounded", activation=activation))[-1]
    figures, verdict = check_higher(get_errors(worst), _get_working_limit(evidence))
    return Finding(f"{figures}, at k = {worst.values['threshold']}", verdict)


def check_lags_relu(activation: str, evidence: Evidence) -> Finding:
    bounded = evidence.get_best("bounded", activation=activation)
    relu = evidence.get_best("unbounded", activation="relu")
    return check_higher(get_errors(bounded), get_errors(relu))


def check_wider_than_backprop(factor: float, rate: float, evidence: Evidence) -> Finding:
    """The weights span over `factor` times those of backprop at the learning rate `rate`."""
    return _check_span_ratio(factor, evidence.get_best("backprop", learning_rate=rate), evidence)


def check_halves_span(grid: str, evidence: Evidence) -> Finding:
    """The weights span over twice those of the control in `grid`."""
    return _check_span_ratio(2, evidence.get_best(grid), evidence)


def check_span_shrinks_with_depth(evidence: Evidence) -> Finding:
    summaries_by_seed = map(summarise_weights, evidence.load_runs(evidence.get_best(FF)))
    spans = [
        [w.maximum - w.minimum for w in layer] for layer in zip(*summaries_by_seed, strict=True)
    ]
    verdict = combine_verdicts(judge_less(after, before) for before, after in pairwise(spans))
    return Finding(", ".join(str(Spread.from_values(span)) for span in spans), verdict)


def check_label_weights_spike(evidence: Evidence) -> Finding:
    label_sizes = []
    data_sizes = []
    for run in evidence.load_runs(evidence.get_best(FF)):
        squares = get_first_dense_layer(run).weight.detach().square()
        is_label = get_label_input_mask(run)
        label_sizes.append(float(squares[is_label].mean().sqrt()))
        data_sizes.append(float(squares[~is_label].mean().sqrt()))
    return check_higher(label_sizes, data_sizes)


def _get_working_limit(evidence: Evidence) -> Sample:
    relu = evidence.get_best("unbounded", activation="relu")
    return [WORKING_FACTOR * error for error in get_errors(relu)]


def _check_span_ratio(factor: float, other: Cell, evidence: Evidence) -> Finding:
    spans = [_measure_span(run) for run in evidence.load_runs(evidence.get_best(FF))]
    other_spans = [_measure_span(run) for run in evidence.load_runs(other)]
    limit = [factor * span for span in other_spans]
    return Finding(format_pair(spans, other_spans), judge_less(limit, spans))


def _measure_span(run: Run) -> float:
    layers = summarise_weights(run)
    return max(layer.maximum for layer in layers) - min(layer.minimum for layer in layers)
