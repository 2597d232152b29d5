"""The recipes of the authors' set-ups, and the settings that they need."""

import pytest
import torch
import torch.nn.functional as F
from helpers import make_batch, make_method

from fwdfwd import recipes
from fwdfwd.config.validation import resolve_settings
from fwdfwd.methods.step_state import Progress
from fwdfwd.sweeps.plan import compute_job_digest
from fwdfwd.tasks import create_task
from fwdfwd.training.setup import build_method, build_model, get_model_spec


@pytest.mark.parametrize("method", ["two-pass", "unsupervised"])
@pytest.mark.parametrize(
    ("overrides", "deviations"),
    [
        ({"initialisation": "fan-out"}, [400**-0.5, 25**-0.5]),
        ({"initialisation": "fan-out", "initial_scale": 3}, [3 * 400**-0.5, 3 * 25**-0.5]),
    ],
)
def test_initial_weights_have_the_requested_deviation(method, overrides, deviations):
    layers = make_method(method, widths=[400, 25], **overrides).network.layers
    assert [layer.weight.std().item() for layer in layers] == pytest.approx(deviations, rel=0.05)


def test_paper_sgd_takes_the_steps_of_the_authors_loss_and_optimizer():
    """With two classes, a random negative is always the other label."""
    overrides = {"widths": [40], "threshold": 0.3, "precision": "float32"}
    settings = resolve_settings(recipes.load_recipe("paper-sgd")["images"], overrides)
    model = build_model(settings, (3, 4), create_task(range(2)))
    network = model.network
    method = build_method(settings, network, get_model_spec(settings, model))
    initial_weight = network.layers[0].weight.detach().clone()
    weight = initial_weight.clone().requires_grad_()
    bias = torch.zeros(40, requires_grad=True)
    optimizer = torch.optim.SGD([weight, bias], 1e-3, momentum=0.9, weight_decay=3e-4)
    for step in range(4):
        batch = make_batch(step, classes=2)
        x, labels = batch
        rows = torch.cat([network.embed(x, labels), network.embed(x, 1 - labels)])
        logits = (F.rms_norm(rows, [12]) @ weight + bias).relu().square().sum(1) - 0.3 * 40
        is_positive = (torch.arange(len(rows)) < len(x)).float()
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits, is_positive).backward()
        optimizer.step()
        method.run_step(batch, Progress(step, 4))
    actual = network.layers[0].weight - initial_weight
    torch.testing.assert_close(actual, weight - initial_weight, rtol=1e-2, atol=1e-6)


def test_newer_settings_change_a_sweep_digest_only_when_they_are_set():
    """The expected digests come from version 0.1.0, whose sweeps must still resume."""

    def compute_digest(**values):
        return compute_job_digest([], resolve_settings(values), {})

    assert compute_digest(method="two-pass") == "b43476a37a59"
    assert compute_digest(method="every-layer") == "58e64c29d1fb"
    assert compute_digest(method="two-pass", initial_scale=2) != "b43476a37a59"
