"""Recipes and overrides, resolved to validated settings."""
