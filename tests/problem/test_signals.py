"""Sensor faults and damaged sound, against plain NumPy and SciPy."""

import math

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops
from scipy import signal

import kerascov as kc
from kerascov.threats import Audio, SensorFaults

pytestmark = pytest.mark.numerical
STEPS, RATE = 40, 8000
X = np.float32(np.random.default_rng(0).normal(size=(30, STEPS, 4)) * [1, 10, 0.01, 3] + [0, 500, 1, -7])
MEAN, DEVIATION = X.mean((0, 1), np.float64), X.std((0, 1), np.float64)
SOUND = np.float32(np.random.default_rng(1).uniform(-0.05, 0.05, (5, 10_000)))


def each(threat, x):
    for at, variation in enumerate(threat.variations):
        made = threat.apply(ops.convert_to_tensor(x), np.full(len(x), at, "int32"))
        yield variation, np.array(ops.convert_to_numpy(made))


def plain_fault(x, kind, severity, way, fill="mean"):
    """On all channels of one series, by the table in the guide."""
    x, steps, at, sign = np.float64(x), len(x), severity - 1, -1 if way in ("down", "slow") else 1
    t = np.arange(steps)
    if kind == "offset":
        return x + sign * 0.1 * severity * DEVIATION
    if kind == "drift":
        return x + sign * np.linspace(0, 0.2 * severity, steps)[:, None] * DEVIATION
    if kind == "gain":
        return MEAN + (x - MEAN) * (1 + severity / 10) ** sign
    if kind == "clip":
        return np.clip(x, *(MEAN + end * (2, 1.6, 1.3, 1, 0.75)[at] * DEVIATION for end in (-1, 1)))
    if kind == "lag":
        return x[np.maximum(t - math.ceil(steps * (1, 2, 4, 7, 10)[at] / 100), 0)]
    if kind == "stretch":
        places = t[-1] - t[::-1] * (1.05, 1.1, 1.15, 1.2, 1.3)[at] ** sign
        return np.column_stack([np.interp(places, t, channel) for channel in x.T])
    length, first = math.ceil(steps * (5, 10, 15, 25, 34)[at] / 100), int(kind == "stuck")
    start = {"at the start": first, "in the middle": (first + steps - length) // 2, "at the end": steps - length}[way]
    run = (t >= start) & (t < start + length)
    bridge = np.column_stack([np.interp(t, t[~run], channel[~run]) for channel in x.T])
    return np.where(run[:, None], x[start - 1] if first else {"mean": MEAN, "linear": bridge}.get(fill, fill), x)


@pytest.mark.parametrize(
    ("kind", "fill"),
    [*((kind, "mean") for kind in SensorFaults.NAMES[2:]), ("gap", "linear"), ("gap", -1)],
)
def test_a_fault_is_the_plain_one_on_its_share_of_the_channels(kind, fill):
    for (_, severity, way), made in each(SensorFaults(X, kind, fill=fill), X):
        wanted = np.array([plain_fault(one, kind, severity, way, fill) for one in X])
        is_faulty = (np.abs(made - wanted) < 1e-3 * DEVIATION).all(axis=1)
        is_clean = (made == X).all(axis=1)
        assert (is_faulty | is_clean).all()
        assert (is_faulty.sum(axis=1) >= (count := (1, 1, 2, 2, 4)[severity - 1])).all()
        assert ((~is_clean).sum(axis=1) <= count).all()
        assert (~is_clean).any(axis=0).all()


def test_noise_and_spikes_have_their_sizes_and_follow_the_input():
    threat = SensorFaults(X, ["noise", "spike"], 5)
    (_, noisy), (_, anywhere), (_, last) = each(threat, X)
    np.testing.assert_allclose((noisy - X).std((0, 1)), 0.6 * DEVIATION, rtol=0.08)
    for spiked in (anywhere, last):
        sizes = np.abs(spiked - X) / DEVIATION
        np.testing.assert_allclose(sizes[sizes > 0], 6, rtol=1e-3)
        assert (sizes > 0).any(axis=1).all() and (sizes > 0).mean() < 0.1
    assert (last[:, -1] != X[:, -1]).all()
    np.testing.assert_allclose(next(each(SensorFaults(X, "noise", 5), X[::-2]))[1], noisy[::-2], atol=2e-4)


def reads_step(step):
    """Says whether one step of the first channel is above 0."""
    series = keras.Input((STEPS, 4))
    return keras.Model(series, ops.sigmoid(series[:, step, :1]))


def test_the_harshest_runs_reach_every_step_and_channel():
    hit = np.any([made != X for _, made in each(SensorFaults(X, "gap", 5), X)], axis=0)
    assert hit.all()


@pytest.mark.parametrize("padding", [0.0, -99.0])
@pytest.mark.parametrize("shown_by", ["the model", "the user"])
def test_padding_stays_and_faults_keep_to_the_real_steps(padding, shown_by):
    lengths = np.random.default_rng(0).integers(12, STEPS, len(X))
    real = np.arange(STEPS)[:, None] < lengths[:, None, None]
    x, seen = np.where(real, X, np.float32(padding)), []
    threat = SensorFaults(x, ["stuck", "lag", "stretch"], 5, padding=None if shown_by == "the model" else padding)
    if shown_by == "the user":
        for (kind, _, way), made in each(threat, x):
            seen.append(np.array_equal(made[~real[..., 0]], x[~real[..., 0]]))
            for one, own, length in zip(made, X, lengths, strict=True):
                np.testing.assert_allclose(one[:length], plain_fault(own[:length], kind, 5, way), 1e-4, 1e-4)
        assert all(seen)
        return
    # It gives the last real reading, which a run that ended in the padding would never touch.
    last = layers.SimpleRNN(1, None)
    model = keras.Sequential([keras.Input((STEPS, 4)), layers.Masking(padding), last])
    last.set_weights([np.eye(4, 1), np.zeros((1, 1)), np.zeros(1)])
    task, y = kc.tasks.Regression(model, 1e-4), X[np.arange(len(X)), lengths - 1, :1]
    table = kc.sweep(task, x, y, threat).to_frame().set_index(["variation", "way"])
    assert table.accuracy.tolist() == [1, 1, 0, 0, 1, 1]
    found = kc.evaluate(task, x, y, threat)
    assert found.robust_accuracy == 0 and (found.x[~real[..., 0]] == padding).all()
    moved = kc.sweep(task, x, y, SensorFaults(x, "offset", 5)).metrics["mae"][1]
    assert moved == pytest.approx(0.5 * X[real[..., 0], 0].std(), rel=1e-3)


def test_real_zeros_are_no_padding_and_a_stuck_sensor_repeats_its_last_good_reading():
    dawn = np.float32(np.arange(STEPS) >= 10)[:, None] * X
    assert (next(each(SensorFaults(dawn, "offset", 5), dawn))[1][:, :10] > 0).all()
    gapped = np.where(np.arange(STEPS)[:, None] == 25, np.float32("nan"), X)
    *_, (_, made) = each(SensorFaults(X, "stuck", 5), gapped)
    assert (made[:, 26:] == X[:, 24:25]).all() and np.isnan(made[:, 25]).all()


def test_a_gap_of_nan_reaches_a_model_that_fills_it():
    series = keras.Input((STEPS, 4))
    counter = keras.Model(series, ops.sum(ops.cast(ops.isnan(series), "float32"), axis=(1, 2)))
    threat = SensorFaults(X, "gap", 5, fill=np.nan)
    found = kc.evaluate(kc.tasks.Regression(counter, 1), X, np.zeros(len(X)), threat)
    assert found.metrics["mae"] == (0, 14 * 4) and np.isnan(found.x).sum() == len(X) * 14 * 4
    assert np.isnan(threat.sample(X)).sum() == len(X) * 14 * 4


@pytest.mark.parametrize("reference", [X[:, :, 1], X[:, :, 1:2], X[:, :, 1].ravel(), pd.DataFrame(X[:, :, 1].ravel())])
@pytest.mark.parametrize("x", [X[:, :, 1], X[:, :, 1:2]])
def test_one_channel_in_any_form(reference, x):
    np.testing.assert_allclose(next(each(SensorFaults(reference, "offset", 5), x))[1] - x, DEVIATION[1] / 2, 1e-3)


def test_a_fault_of_ones_own_is_swept_and_trained_on():
    def reversed_(x, severity):
        return -x

    model, threat = reads_step(3), SensorFaults(X, ["offset", reversed_], 1)
    table = kc.sweep(model, X, X[:, 3, 0] > 0, threat).to_frame()
    assert table.variation.tolist() == ["offset", "offset", "reversed_"] and table.accuracy.iloc[-1] == 0
    kc.testing.check_threat(threat, X[:4])


def tone(hertz):
    return np.float32(0.1 * np.sin(2 * np.pi * hertz * np.arange(RATE) / RATE))[None]


def test_sound_is_damaged_as_scipy_does_it():
    def delayed(seconds):
        return signal.lfilter(np.r_[np.zeros(round(seconds * RATE)), 1], 1, SOUND)

    def filtered(kind, hertz):
        return signal.lfilter(*signal.butter(4, hertz, kind, fs=RATE), SOUND)

    def band(share):
        return signal.resample(signal.resample(SOUND, round(10_000 * share), axis=1), 10_000, axis=1)

    wanted = {
        "echo": [SOUND + 0.3 * delayed(one) for one in (0.125, 0.25, 0.5, 1)],
        "shift": list(map(delayed, (0.025, 0.05, 0.1, 0.2))),
        "low_pass": [filtered("lowpass", one) for one in (3600, 2833, 1667, 500)],
        "high_pass": [filtered("highpass", one) for one in (500, 1333, 2167, 3000)],
        "gain": [np.clip(SOUND * 10 ** (one / 20), -1, 1) for one in (10, 20, 30, 40)],
        "resample": list(map(band, (0.75, 0.5, 0.25, 0.125))),
    }
    for (kind, severity, _), made in each(Audio(RATE, list(wanted)), SOUND):
        np.testing.assert_allclose(made, wanted[kind][severity - 1], atol=1e-5, err_msg=kind)


def test_noise_has_its_decibels_and_speed_moves_a_tone():
    ratios = [10 * np.log10(np.var(SOUND) / np.var(made - SOUND)) for _, made in each(Audio(RATE, "noise"), SOUND)]
    np.testing.assert_allclose(ratios, (10, 5, 1, -10), atol=0.1)
    pitches = [np.abs(np.fft.rfft(made[0])).argmax() for _, made in each(Audio(RATE, "speed"), tone(400))]
    assert pitches == [500, 600, 700, 800, 350, 300, 250, 200]


def test_an_echo_that_comes_too_late_is_not_counted_as_survived():
    model = keras.Sequential([keras.Input((3000,)), layers.Dense(2, "softmax")])
    assert kc.sweep(model, SOUND[:, :3000], threat=Audio(RATE, "echo")).to_frame().severity.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Audio(), "sample rate"),
        (lambda: Audio(16), "hertz"),
        (lambda: Audio(RATE, "hum"), "'hum'"),
        (lambda: Audio(RATE, severities=5), "1 to 4"),
        (lambda: Audio(RATE).sample(X), r"shape \(40, 4\)"),
        (lambda: SensorFaults(X, "frozen"), "'frozen'"),
        (lambda: SensorFaults(X, fill="last"), "'last'"),
        (lambda: SensorFaults(0 * X), "never varies"),
        (lambda: SensorFaults(X[..., None]), r"\(30, 40, 4, 1\)"),
        (lambda: SensorFaults(pd.DataFrame({"time": ["noon", "one"]})), "column of times"),
        (lambda: SensorFaults(X).sample(X[..., :3]), "has 4 channels"),
        (lambda: SensorFaults(X).sample(X[..., None]), r"shape \(40, 4, 1\)"),
        (lambda: SensorFaults(X, lambda x, severity: x[:, 1:]).sample(X), "in the shape"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(kc.InputError, match=words):
        call()


def test_standardised_data_needs_no_bounds_and_padding_does_not_lift_them():
    x, threat = np.float32((X - MEAN) / DEVIATION), kc.Threat(0.3)
    model, exact = reads_step(3), np.abs(x[:, 3, 0]) > 0.3
    assert (kc.evaluate(model, x, x[:, 3, 0] > 0, threat, "quick").robust == exact).all()
    assert (kc.evaluate(model, x, x[:, 3, 0] > 0, threat, [kc.attacks.PGD(threat)]).robust == exact).all()
    assert np.abs(threat.sample(x) - x).max() <= 0.3001 and threat.bounds == (0, 1)
    with pytest.raises(kc.InputError, match="outside the bounds"):
        kc.evaluate(model, x, threat=kc.Threat(0.3, bounds=(0, 1)))
    with pytest.raises(kc.InputError, match="outside the bounds"):
        kc.evaluate(model, np.tanh(x), threat=threat)
    assert kc.robustness_curve(model, x, None, threat, [0.3], "quick").threat.bounds == (-np.inf, np.inf)
    padded = np.where(np.arange(STEPS)[:, None] < 30, np.clip(x, 0, 1), np.float32(-9))
    masked = keras.Sequential([keras.Input((STEPS, 4)), layers.Masking(-9.0), layers.SimpleRNN(2)])
    assert kc.evaluate(masked, padded, threat=threat, attacks="quick").x[:, :30].min() == 0
