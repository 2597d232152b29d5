"""Readers, downloads, splits, features and batches. Nothing here knows about networks."""
