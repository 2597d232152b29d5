"""The paper's algorithm as a loop of your own. `fwdfwd.nn` is ordinary PyTorch."""

import torch
from sklearn.datasets import load_digits

from fwdfwd import nn

torch.manual_seed(0)
x, y = map(torch.as_tensor, load_digits(return_X_y=True))
x, (known, new) = x.float() / 16, torch.randperm(len(y)).split(1400)

network = nn.TwoPassNetwork([nn.Dense(64 + 10, 128), nn.Dense(128, 128)], classes=10)
optimizer = torch.optim.Adam(network.layers.parameters(), lr=0.003)
for _ in range(40):
    for rows in known[torch.randperm(len(known))].split(100):
        positives = network.activities(network.embed(x[rows], y[rows]))
        negatives = network.activities(network.embed(x[rows], nn.random_negatives(y[rows], 10)))
        for positive, negative in zip(positives, negatives, strict=True):
            nn.threshold_loss(nn.mean_square(positive), nn.mean_square(negative)).backward()
        optimizer.step()
        optimizer.zero_grad()

wrong = network(x[new], "goodness").argmax(1) != y[new]
print(f"Test error: {100 * wrong.float().mean():.2f}%")
