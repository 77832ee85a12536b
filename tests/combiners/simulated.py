"""Members of known difficulty."""

import numpy as np
from scipy.special import expit, softmax


def simulate(task, n=400, m=6, seed=0, awkward=None):
    rng = np.random.RandomState(seed)
    shape = (n, 3) if task == "multiclass" else (n,)
    signal, shared = rng.randn(*shape) * 1.5, rng.randn(*shape) * 0.4
    scores = [
        signal * rng.uniform(0.7, 1.2) + shared + rng.randn(*shape) * rng.uniform(0.3, 1.2)
        for _ in range(m)
    ]
    if awkward == "duplicate":
        scores += scores[:3]
    elif awkward == "constant":
        scores += [np.zeros(shape), np.zeros(shape) + 0.3]
    elif awkward == "correlated":
        scores = [scores[0] + 0.01 * score for score in scores]
    if task == "regression":
        return [score + 20 for score in scores], signal + rng.randn(n) + 20
    if task == "binary":
        return [expit(score) for score in scores], (rng.rand(n) < expit(signal)).astype(int)
    y = (signal + rng.gumbel(size=shape)).argmax(axis=1)
    return [softmax(score, axis=1) for score in scores], y
