"""The authors' logged test error on MNIST, by epoch.

logs.csv was extracted from the Weights & Biases logs of Gandhi, Gala, Kornberg and Sridhar, at
github.com/Ads-cmu/ForwardForward, branch `threshhold`, directory `new_code/wandb`. Some of its
thresholds are inferred from run names.
"""

import csv
from pathlib import Path

from fwdfwd.optim.schedules import Schedule, expand_by_depth
from fwdfwd.sweeps.plan import Job

# The settings that all of the logged runs share.
LOGGED_SETTINGS = {
    "method": "two-pass",
    "activation": "relu",
    "optimizer": "sgd",
    "initial_scale": 1,
}
SCHEDULED_RUN = "zphlrf1x"  # k starts at 0.15, and grows by 10% every 10 epochs.
SCHEDULED_EPOCHS = 90


def get_logged_curve(job: Job) -> list[float]:
    """Return the readout's test error by epoch in the authors' run that `job` repeats, if any."""
    values = dict(job.settings)
    has_logged_settings = all(values.get(key) == value for key, value in LOGGED_SETTINGS.items())
    if job.recipe != "paper-sgd" or not has_logged_settings:
        return []
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    if values["threshold_schedule"] == Schedule():
        first_k, last_k = expand_by_depth(values["threshold"], 2)
        key = "no", f"{first_k:g}", f"{last_k:g}"
        rows = [row for row in rows if (row["scheduled"], row["first_k"], row["last_k"]) == key]
    elif job.settings.epochs == SCHEDULED_EPOCHS:
        rows = [row for row in rows if row["run"] == SCHEDULED_RUN]
    else:  # A shorter run compresses the schedule.
        return []
    return [float(row["readout_error"]) for row in rows[: job.settings.epochs]]
