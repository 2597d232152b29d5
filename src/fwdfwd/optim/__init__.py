"""Optimizers for one layer, and values that vary with depth and with time."""
