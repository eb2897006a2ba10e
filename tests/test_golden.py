"""Seeded results that moving and renaming code must not change.

After a deliberate change to a method, write them anew with `python -m tests.test_golden`.
"""

import json
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov import attacks, fuzzing

FILE = Path(__file__).with_name("golden.json")
X = np.random.default_rng(0).uniform(0.1, 0.9, (24, 8, 8, 1)).astype("float32")
LINF, L2 = kc.Threat(0.04), kc.Threat(0.3, "l2")


def network(gain=1.0):
    """Smooth, so that another processor's rounding changes no step's sign."""
    stack = [keras.layers.Flatten(name="flat"), keras.layers.Dense(12, "tanh", name="hidden")]
    model = keras.Sequential([keras.Input((8, 8, 1)), *stack, keras.layers.Dense(4, "softmax", name="classes")])
    rng = np.random.default_rng(0)
    first = gain * rng.normal(0, 0.3, (64, 12))
    model.set_weights([first, -0.5 * first.sum(axis=0), rng.normal(size=(12, 4)), np.zeros(4)])
    return model


def of_inputs(found):
    weights = np.cos(np.arange(64)).reshape(8, 8, 1)
    return [float(((found.x - found.x0) * weights).sum()), found.cost.forward, found.cost.backward]


def attacked(attack):
    def run(model):
        found = attack(model, X, seed=1)
        return [int(found.success.sum()), *of_inputs(found)]

    return run


def fuzzed(fuzzer):
    def run(model):
        found = fuzzer()(model, X[:8], budget=160, seed=1, verbose=False)
        return [len(found), found.tried, *of_inputs(found)]

    return run


def hardened(model):
    y = np.argmax(model(X), axis=1)
    options = {"rounds": 2, "updates": 6, "seeds": 12, "cases": 4, "batch_size": 10, "max_clean_drop": 1}
    done = kc.harden(model, (X[:16], y[:16]), (X[16:], y[16:]), LINF, seed=1, verbose=False, **options)
    rounds = [[one.robust_accuracy, one.static_accuracy, one.generated, float(one.fol.sum())] for one in done.history]
    return np.ravel(rounds).tolist()


def audited(model):
    plan = {"attacked": 24, "curve": 20, "fuzz": 60, "effort": 1, "checks": 0}
    record = kc.audit(model, X, None, LINF, plan=plan, time_limit=None, seed=1).to_dict()
    return [record["robust_accuracy"], *record["curve"]["robust_accuracy"], *record["fuzz"].values()]


RUNS = {
    "FGSM": attacked(attacks.FGSM(LINF, random_start=True)),
    "BIM": attacked(attacks.BIM(L2, 4)),
    "PGD": attacked(attacks.PGD(LINF, 4, restarts=2)),
    "APGD": attacked(attacks.APGD(L2, 6, loss="targeted", targets=2)),
    "Square": attacked(attacks.Square(LINF, 30)),
    "RandomSearch": attacked(attacks.RandomSearch(L2, 30)),
    "CW": attacked(attacks.CW(steps=20, rounds=2, initial_constant=1)),
    "JSMA": attacked(attacks.JSMA()),
    "FOLFuzz": fuzzed(lambda: fuzzing.FOLFuzz(kc.Threat(0.6, "l2"))),
    "DLFuzz": fuzzed(lambda: fuzzing.DLFuzz(kc.Threat(0.1))),
    "ADAPT": fuzzed(lambda: fuzzing.ADAPT(kc.Threat(0.1))),
    "DeepXplore": fuzzed(lambda: fuzzing.DeepXplore(network(0.3), constraint=None, steps=10)),
    "DeepHunter": fuzzed(lambda: fuzzing.DeepHunter(mutants=5)),
    "MutationFuzzer": fuzzed(lambda: fuzzing.MutationFuzzer(lambda x, rng: rng.normal(x, 0.3), kc.Threat(0.3))),
    "RandomNoise": fuzzed(lambda: fuzzing.RandomNoise(kc.Threat(0.3))),
    "harden": hardened,
    "audit": audited,
}


@pytest.fixture(scope="module")
def model():
    return network()


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")
def test_a_seeded_run_gives_the_recorded_result(name, model):
    np.testing.assert_allclose(RUNS[name](model), json.loads(FILE.read_text())[name], rtol=1e-3, atol=2e-3)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = {name: json.dumps(np.round(run(network()), 4).tolist()) for name, run in RUNS.items()}
    FILE.write_text("{\n" + ",\n".join(f'  "{name}": {values}' for name, values in results.items()) + "\n}\n")
