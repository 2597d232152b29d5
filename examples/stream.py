"""Learn from a stream, a few rows at a time, testing on each chunk before training on it."""

import numpy as np
from sklearn.datasets import make_moons

from fwdfwd import FFClassifier

model, errors = FFClassifier(random_state=0), []
for number in range(100):
    x, y = make_moons(64, noise=0.15, random_state=number)
    if number:
        errors.append(1 - model.score(x, y))
    model.partial_fit(x, y, classes=[0, 1])

print(f"Test error: {100 * np.mean(errors[-20:]):.2f}%")
