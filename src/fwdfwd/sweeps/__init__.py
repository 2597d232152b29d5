"""Sweeps: grids of settings and seeds, run in parallel and ranked on validation error."""
