"""The names of a layer's scores in reports and in the command's output."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The command imports this module before it needs PyTorch.
    from fwdfwd.methods.settings import Settings
    from fwdfwd.nn.networks import Inference


def get_score_name(settings: "Settings") -> str:
    """Return "goodness" if `settings` has a goodness function, or else "score", as for a head."""
    return "goodness" if hasattr(settings, "goodness") else "score"


def get_mode_name(settings: "Settings", mode: "Inference") -> str:
    """Return the display name of `mode`. The mode "goodness" sums layers' scores of any kind."""
    is_misleading = mode == "goodness" and get_score_name(settings) != "goodness"
    return "layer scores" if is_misleading else mode
