"""DSA, LSA and CAM against dnn-tip and SciPy, on LeNet-5's traces of MNIST. Fitting is timed too."""

import contextlib
import io
import warnings

import numpy as np
from dnn_tip import prioritizers
from dnn_tip import surprise as tip
from scipy.stats import gaussian_kde

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report, timed


def traces(model, x):
    found = kc.activations(model, x, ["fc2", "predictions"])
    return found["fc2"], found["predictions"].argmax(axis=1)


def dsa(train, test):
    test = tuple(part[:500] for part in test)
    with contextlib.redirect_stderr(io.StringIO()):
        peer_seconds, expected = timed(lambda: tip.DSA(*train)(*test))
    seconds = race({"ours": lambda: kc.surprise.DSA().adapt(*train).score(*test)}, rounds=9)["ours"]
    found = kc.surprise.DSA().adapt(*train).score(*test)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    note = f"{peer_seconds:.1f} s against {seconds:.3f} s; values within {np.abs(found - expected).max():.0e}"
    report("DSA, 500 inputs against 60,000 traces: dnn-tip / ours", peer_seconds / seconds, at_least=100, note=note)


def lsa(train, test):
    method = kc.surprise.LSA().adapt(*train)
    kept = np.delete(np.arange(train[0].shape[1]), method.dropped)

    def peer():
        scores = np.empty(len(test[0]))
        for label in range(10):
            density = gaussian_kde(train[0][train[1] == label][:, kept].T.astype("float64"))
            scores[test[1] == label] = -density.logpdf(test[0][test[1] == label][:, kept].T)
        return scores

    peer_seconds, expected = timed(peer)
    seconds = race({"ours": lambda: kc.surprise.LSA().adapt(*train).score(*test)}, rounds=3)["ours"]
    found = method.score(*test)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
    note = f"{peer_seconds:.1f} s against {seconds:.2f} s; values within {np.abs(found - expected).max():.0e}"
    work = f"LSA, {len(found):,} inputs, {len(kept)} features: SciPy's KDE / ours"
    report(work, peer_seconds / seconds, at_least=2.5, note=note)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True):
            tip.LSA(train[0][train[1] == 0])
        outcome = "runs"
    except np.linalg.LinAlgError:
        outcome = "raises LinAlgError"
    print(f"  {np.isfinite(found).sum():,} of {len(found):,} scores are finite; dnn-tip's LSA {outcome}")


def cam(model, x, reference, sections):
    profiles = kc.coverage.Tracker(model, kc.coverage.KMNC(sections)).adapt(reference).profiles(x)
    scores = profiles.sum(axis=1)
    copies = [profiles.copy() for _ in range(3)]  # dnn-tip erases what it is given
    orders = {}
    seconds = race(
        {
            "peer": lambda: orders.update(peer=list(prioritizers.cam(scores, copies.pop()))),
            "ours": lambda: orders.update(ours=kc.coverage.cam(profiles)),
        },
        rounds=3,
        warm_up=False,
    )
    curves = [np.bitwise_or.accumulate(np.packbits(profiles, axis=1)[order]) for order in orders.values()]
    np.testing.assert_array_equal(*curves)
    note = f"{seconds['peer']:.2f} s against {seconds['ours']:.3f} s; same coverage after each pick"
    work = f"CAM, {len(x):,} inputs, KMNC with {sections} sections: dnn-tip / ours"
    report(work, seconds["peer"] / seconds["ours"], at_least=10, note=note)


def main():
    model, x_train, x_test = shared.deepxplore_lenet(5), shared.mnist("train")[0], shared.mnist()[0]
    train, test = traces(model, x_train), traces(model, x_test)
    dsa(train, test)
    lsa(train, test)
    for sections in (10, 100):
        cam(model, x_test, x_train, sections)
