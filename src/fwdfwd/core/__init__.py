"""Building blocks that depend on no other part of the package."""
