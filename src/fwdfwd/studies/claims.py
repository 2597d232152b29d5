"""The paper's claims and this project's own questions, each as a check on its study's runs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from fwdfwd.studies import checks
from fwdfwd.studies.datasets import PAPER_DATASETS
from fwdfwd.studies.evidence import Evidence, Finding, MissingRunsError
from fwdfwd.sweeps.results import Judgement, Sweep

# The epochs that a verdict needs. In the authors' logs, thresholds have their final order by 12.
RANKING_EPOCHS = 12
ADAM_EPOCHS = 63
SCHEDULER_EPOCHS = 90
TEXT_EPOCHS = 6

PYRAMID = {"first": 0.3, "last": 0.8}


class Claim(NamedTuple):
    """A statement to check.

    Attributes:
        claim: The statement.
        paper: The paper's figure, or None if the paper does not make the claim. "(logs)" marks the
            best epoch in the authors' logs, where the paper prints no figure.
        check: The comparison.
        min_epochs: The length that the longest of its runs needs for a verdict.
    """

    claim: str
    paper: str | None
    check: Callable[[Evidence], Finding]
    min_epochs: int = RANKING_EPOCHS


CLAIMS = {
    "table1": [
        Claim(
            "Images: FF's error is within 0.21 points of backprop's",
            "1.37 against 1.16",
            partial(checks.check_error_gap, "images", 0.21),
            ADAM_EPOCHS,
        ),
        Claim(
            "Images: FF takes more epochs to converge",
            "63 against 20",
            partial(checks.check_slower_than_backprop, "images"),
            ADAM_EPOCHS,
        ),
        Claim(
            "Images: the readout beats goodness",
            "no figure",
            checks.check_readout_beats_goodness,
            ADAM_EPOCHS,
        ),
        Claim(
            "Text: FF's error is below backprop's",
            "15.14 against 15.3",
            partial(checks.check_error_gap, "text", 0),
            TEXT_EPOCHS,
        ),
        Claim(
            "Text: FF takes more epochs to converge",
            "6 against 3",
            partial(checks.check_slower_than_backprop, "text"),
            TEXT_EPOCHS,
        ),
    ],
    "threshold": [
        Claim(
            "k of 0.3 to 0.5 beats Hinton's 1",
            "1.52 against 2.20 (logs)",
            partial(checks.check_beats, "SGD", "threshold", (0.3, 0.5), 1),
        ),
        Claim(
            "k = 0.3 beats 0.005",
            "1.52 against 5.43 (logs)",
            partial(checks.check_beats, "SGD", "threshold", 0.3, 0.005),
        ),
        Claim(
            "k = 1 beats 5",
            "2.20 against 4.39 (logs)",
            partial(checks.check_beats, "SGD", "threshold", 1, 5),
        ),
        Claim(
            "With Adam, threshold 10 beats 0.5",
            "about 8% better",
            partial(checks.check_beats, "Adam", "threshold", 10, 0.5),
            ADAM_EPOCHS,
        ),
        Claim(
            "With Adam, threshold 10 takes more epochs than 0.5",
            "no figure",
            partial(checks.check_converges_later, "Adam", 10, 0.5),
            ADAM_EPOCHS,
        ),
    ],
    "pyramid": [
        Claim(
            "Rising k (0.3 to 0.8) beats constant k (0.3)",
            "1.44 against 1.52 (logs)",
            partial(checks.check_beats, "rising and constant k", "threshold", PYRAMID, 0.3),
        ),
        Claim(
            "Rising k (0.5 to 1.75) beats falling k (1.75 to 0.5)",
            "1.53 against 2.19 (logs)",
            partial(
                checks.check_beats,
                "rising and falling k",
                "threshold",
                {"first": 0.5, "last": 1.75},
                {"first": 1.75, "last": 0.5},
            ),
        ),
    ],
    "scheduler": [
        Claim(
            "Growing k beats a constant 1",
            "1.3 against 1.8",
            partial(checks.check_schedule_beats, 1),
            SCHEDULER_EPOCHS,
        ),
        Claim(
            "Growing k beats a constant 0.3",
            None,
            partial(checks.check_schedule_beats, 0.3),
            SCHEDULER_EPOCHS,
        ),
    ],
    "activations": [
        Claim(
            "Most other activations stay under twice ReLU's error",
            "most work",
            checks.check_most_activations_work,
        ),
        *(
            Claim(
                f"{name} exceeds twice ReLU's error at some k",
                "it fails",
                partial(checks.check_fails_at_some_threshold, name),
            )
            for name in ("tanh", "sigmoid")
        ),
        *(
            Claim(
                f"{name} at the better k lags ReLU",
                "it lags",
                partial(checks.check_lags_relu, name),
            )
            for name in ("tanh", "sigmoid")
        ),
    ],
    "weights": [
        Claim(
            "FF's weights span over ten times backprop's",
            "32.55 against 1.10",
            partial(checks.check_wider_than_backprop, 10, 1e-3),
            ADAM_EPOCHS,
        ),
        Claim(
            "The span shrinks with each layer",
            "32.55, 16.23, 12.54, 8.00",
            checks.check_span_shrinks_with_depth,
            ADAM_EPOCHS,
        ),
        Claim(
            "The label inputs' weights have the larger RMS",
            "they spike",
            checks.check_label_weights_spike,
            ADAM_EPOCHS,
        ),
        Claim(
            "FF's weights span over ten times backprop's at the same rate",
            None,
            partial(checks.check_wider_than_backprop, 10, 0.01),
            ADAM_EPOCHS,
        ),
        *(
            Claim(
                f"With {grid}, the span is less than half",
                None,
                partial(checks.check_halves_span, grid),
                ADAM_EPOCHS,
            )
            for grid in ("rate 0.001", "threshold 0.5", "unit-RMS inputs")
        ),
    ],
    "controls": [
        Claim(
            "From a first k of 0.3, rising to 0.8 beats falling to 0.1",
            None,
            partial(
                checks.check_beats, "same first k", "threshold", PYRAMID, PYRAMID | {"last": 0.1}
            ),
        ),
        Claim(
            "At k = 1, larger initial weights lower the error",
            None,
            partial(checks.check_beats, "initial scale at k = 1", "initial_scale", 1.83, 1),
        ),
        Claim(
            "At k = 0.3, smaller initial weights raise the error",
            None,
            partial(checks.check_beats, "initial scale at k = 0.3", "initial_scale", 1, 0.55),
        ),
        Claim(
            "With Adam in place of SGD, k = 0.3 still beats 1",
            None,
            partial(checks.check_beats, "Adam in place of SGD", "threshold", 0.3, 1),
        ),
    ],
}


def judge_claims(
    sweep: Sweep, studies: Sequence[str], is_authors_setup: bool
) -> Iterator[Judgement]:
    """Yield a judgement on each claim of `studies`.

    A claim is "not tested" if its runs are missing, too short or on other data, or unless
    `is_authors_setup`. It keeps whatever figures its runs give.
    """
    for study in studies:
        for claim in CLAIMS[study]:
            evidence = Evidence(sweep, study)
            try:
                figures, verdict = claim.check(evidence)
            except MissingRunsError:
                figures = "its runs were skipped or failed"
                verdict = "not tested"
            cells = evidence.used_cells
            datasets = {cell.dataset for cell in cells}
            epochs = max((len(run.curve) for cell in cells for run in cell.runs), default=0)
            is_papers_data = datasets <= set(PAPER_DATASETS.values())
            is_supported = is_authors_setup and is_papers_data and epochs >= claim.min_epochs
            yield Judgement(
                study=study,
                origin="paper" if claim.paper else "fwdfwd",
                claim=claim.claim,
                paper=claim.paper or "",
                dataset=", ".join(sorted(datasets)),
                ours=figures,
                verdict=verdict if is_supported else "not tested",
            )
