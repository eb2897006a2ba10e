"""BADGE (Ash et al.): doubtful inputs that are unlike each other."""

import numpy as np
from scipy import special

from kerascov._src.measure.probe import Probe, View
from kerascov._src.problem import data
from kerascov._src.problem.checks import is_black_box
from kerascov._src.problem.problem import Problem


def diverse(problem: Problem, x: object, n: int, rng: np.random.Generator) -> np.ndarray:
    """k-means++ on r ⊗ h, which is each input's gradient in the last layer if its prediction is taken for its label."""
    p = special.softmax(problem.objective.decision(problem.predict_logits(x)).astype(np.float64), axis=1)
    r, h = (np.arange(p.shape[1]) == p.argmax(axis=1)[:, None]) - p, _hidden(problem, x, p)
    lengths = np.square(r).sum(axis=1) * np.square(h).sum(axis=1)
    nearest, chosen = np.full(len(p), np.inf), [int(lengths.argmax())]
    while len(chosen) < n:
        last = chosen[-1]
        nearest = np.minimum(nearest, np.maximum(lengths + lengths[last] - 2 * (r @ r[last]) * (h @ h[last]), 1e-300))
        nearest[chosen] = 0
        chosen.append(int(rng.choice(len(p), p=nearest / nearest.sum())))
    return np.array(chosen[:n], int)


def _hidden(problem: Problem, x: object, p: np.ndarray) -> np.ndarray:
    """The last hidden layer, or where there is none to read, the probabilities."""
    if is_black_box(problem.model):
        return p
    probe = Probe(problem.spec, data.few(x), "A diverse choice")
    if not (paths := [tap.path for tap in probe.taps.taps.values() if "penultimate" in tap.presets]):
        return p
    batches = data.Batch(x, None, np.arange(len(p))).split(problem.batch_size)
    return np.concatenate(
        [one["values0"] for one in probe.stream(batches, [View(probe.taps.layout(paths))])], dtype=float
    )
