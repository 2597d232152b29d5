"""Generated data of each kind that the estimator takes."""

import numpy as np
from helpers import make_blobs, make_reviews
from scipy import sparse
from table_helpers import make_customers


def make_sparse_counts(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = sparse.random_array((rows, 20_000), density=1e-3, random_state=rng, format="lil")
    y = np.arange(rows) % 3
    x[np.arange(rows), 10 * y + rng.integers(5, size=rows)] = 1
    return x.tocsr(), y


def make_frame(rows, seed=0):
    table = make_customers(rows, seed, "plan")
    return table.drop(columns="churn"), table.churn


INPUT_FACTORIES = {
    "array": lambda rows, seed=0: make_blobs(rows, (5,), seed=seed),
    "images": lambda rows, seed=0: make_blobs(rows, seed=seed),
    "sparse": make_sparse_counts,
    "frame": make_frame,
    "texts": make_reviews,
}
