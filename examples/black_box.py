"""A noisy two-bit analogue stage between the layers. No gradient could pass it, and none has to."""

import numpy as np

import fwdfwd
from fwdfwd import nn


@nn.in_numpy
def analogue_stage(h):
    noisy = h * np.random.normal(1, 0.1, h.shape)
    return np.digitize(noisy, [0.25, 1, 2])


if __name__ == "__main__":
    # Only the layer behind the box votes, so the error shows what it learned.
    run = fwdfwd.train("digits", between=analogue_stage, widths=[128, 128], voters="last")
    print(f"Test error: {run.summary.test_error:.2f}%")
