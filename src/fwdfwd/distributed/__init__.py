"""Training with the layers divided among processes, which pass each batch along a ring."""
