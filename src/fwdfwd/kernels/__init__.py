"""Internal fast paths. Calls into private APIs are confined to `private_api` and `numba_cache`.

The Numba modules (those that import `jit`) are imported on first use: Numba takes half a second to
load, and a GPU run on numbers never needs it.
"""
