"""How often a verdict is wrong, on models whose faults are known."""

import collections
import warnings

import keras
import numpy as np

import kerascov as kc
from benchmarks.common import report
from tests.truth.plants import CLEAN_FAULTS, HIDDEN_FAULTS, QUIET_FAULTS, Plant


def long_planted_faults(seeds=20, *kinds):
    """`compare` and `audit`, with default settings, on spoilt models and on their healthy twins."""
    warnings.simplefilter("ignore", kc.KerascovWarning)
    twins, passed = collections.Counter(), 0
    for fault in kinds or (*CLEAN_FAULTS, *HIDDEN_FAULTS, *QUIET_FAULTS):
        spoilt, kept = collections.Counter(), {}
        for seed in range(seeds):
            planted = Plant(2 + seed % 2, head=("sigmoid", "softmax")[seed % 2], seed=seed).planted(fault)
            # Models of one shape are used again with other weights, which spares compiling them.
            models = kept.setdefault(seed % 2, planted.models)
            for model, fresh in zip(models, planted.models, strict=True):
                model.set_weights(fresh.get_weights())
            planted = planted._replace(models=models)
            spoilt.update(planted.statuses(2, seed=seed))
            if fault in (CLEAN_FAULTS[0], *QUIET_FAULTS):  # the others have the first one's twins
                twins.update(planted.statuses(1, seed=seed))
        print(f"  {fault}: {dict(spoilt)}; twins so far: {dict(twins)}", flush=True)
        passed += spoilt["passed"]
    report("spoilt models that passed", passed, at_most=0)
    report("share of healthy twins that passed", twins["passed"] / max(twins.total(), 1), at_least=0.9)


def column(index):
    """A model whose score is one column of the data."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
    model.set_weights([np.eye(2)[:, [index]], np.zeros(1)])
    return model


def scores(rng, false_alarms, rows=10_000, positives=100):
    """(x, y). Two models that each catch 80%, raise so many false alarms on average, and are half alike."""
    from scipy import special

    y = rng.permutation(np.arange(rows) < positives).astype(int)
    noise = (rng.normal(size=(rows, 1)) + rng.normal(size=(rows, 2))) / 2**0.5
    means = np.where(y[:, None], special.ndtri(0.8), special.ndtri(np.divide(false_alarms, rows - positives)))
    return np.float32(means + noise), y


def bench_error_rates(trials=200):
    """`compare` on two models that are equally good, and on one whose precision falls from 80% to 60%."""
    old, new = column(0), column(1)
    for name, false_alarms, limit in (("equal", (20, 20), {"at_most": 0.07}), ("worse", (20, 53), {"at_least": 0.9})):
        found = [kc.compare(old, new, *scores(np.random.default_rng(seed), false_alarms)) for seed in range(trials)]
        print(f"  {dict(collections.Counter(one.status for one in found))}")
        report(f"share of {name} models that failed", np.mean([one.worse for one in found]), **limit)
