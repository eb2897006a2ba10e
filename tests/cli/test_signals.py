"""The commands on a table of readings and on a folder of WAV files, against windows and waveforms made by hand."""

import base64
import io
import json
import re
import shlex

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy.io import wavfile

import kerascov as kc

pytestmark = pytest.mark.long
TIMES = pd.date_range("2024", periods=1500, freq="h")
READINGS = pd.DataFrame(np.sin(np.arange(1500)[:, None] / [3, 5]) * [1, 4] + [0, 20], TIMES, ["flow", "<heat>"])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    READINGS.to_csv("readings.csv", index_label="time")


def saved(shape, *stack):
    model = keras.Sequential([keras.Input(shape), *stack])
    model.save("model.keras")
    return model


def figures(run, *words):
    code, out, err = run(*words, "--json")
    assert code == 0, err
    return json.loads(out)


def test_a_forecaster_is_audited_on_its_windows_and_repaired_by_the_printed_command(run):
    model = saved((12, 2), layers.Flatten(), layers.Dense(3))
    values = (READINGS.to_numpy() - [0, 20]) / [1, 4]
    windows = np.stack([values[start : start + 15] for start in range(1486)])
    x, y = windows[:, :12], windows[:, 12:, 1]
    model.set_weights([np.linalg.lstsq(x.reshape(-1, 24), y)[0], np.zeros(3)])
    model.save("model.keras")
    flags = "--forecast=<heat>", "--tolerance=0.2", "--mean=0,20", "--std=1,4", "--faults=spike", "--severities=1,2"
    swept = figures(run, "sweep", "model.keras", "readings.csv", *flags)
    assert (swept["inputs"], swept["clean_accuracy"]) == (len(x[::3]), 1) and swept["metrics"]["mae"][0] < 1e-3
    outputs = "--out=a.json", "--out=a.html", "--reference=readings.csv"
    audit = figures(run, "audit", "model.keras", "readings.csv", *flags, *outputs)
    page = open("a.html", encoding="utf-8").read()  # noqa: SIM115
    assert "Forecast (truth dashed)" in page and "&lt;heat&gt;, from" in page and "<heat>" not in page
    repair = shlex.split(audit["settings"]["commands"]["repair"])[1:]
    done = figures(run, *repair, "--rounds=1", "--updates=5")
    assert done["history"][0]["clean_accuracy"] == 1 and "sensor_faults on average" in done["history"][0]["under"]


@pytest.mark.parametrize("words", [(0, 1), ("normal", "anomalous")])
def test_a_window_is_anomalous_if_any_reading_is(run, words):
    model = saved((10, 1), layers.Dense(1))
    model.set_weights([np.zeros((1, 1)), np.zeros(1)])
    model.save("model.keras")
    odd = np.arange(1500) % 70 == 3
    pd.DataFrame({"flow": READINGS.flow + 9 * odd, "label": np.array(words)[1 * odd]}).to_csv("labelled.csv")
    swept = figures(run, "sweep", "model.keras", "labelled.csv", "--task=anomaly", "--threshold=2", "--faults=offset")
    assert (swept["inputs"], swept["clean_accuracy"]) == (150, 1)
    assert figures(run, "sweep", "model.keras", "labelled.csv", "--task=anomaly", "--threshold=99", "--faults=offset")[
        "clean_accuracy"
    ] == pytest.approx(1 - odd.sum() / 150)


def test_wav_files_of_any_depth_and_rate_are_read_alike_and_can_be_played(run, tmp_path):
    def clip(loudness, rate):
        return loudness * np.cos(2 * np.pi * 50 * np.arange(rate // 8) / rate)

    forms = [
        (8000, lambda x: np.int16(x * 32768)),
        (8000, lambda x: np.uint8(x * 128 + 128)),
        (16000, lambda x: np.int32(x * 2**31)),
        (8000, lambda x: np.float32([x, x]).T[:900]),
    ]
    for name, loudness in (("loud", 0.55), ("soft", 0.45)):
        (tmp_path / "clips" / name).mkdir(parents=True)
        for at, (rate, stored) in enumerate(forms * 3):
            wavfile.write(f"clips/{name}/{at}.wav", rate, stored(clip(loudness, rate)))
    model = saved((1000, 1), layers.Flatten(), layers.Dense(1, "sigmoid"))
    model.set_weights([-100 * np.eye(1000)[:, 160:161], np.array([50.0])])
    model.save("model.keras")
    code, _, err = run("audit", "model.keras", "clips")
    assert code == 2 and "[8000, 16000]" in err and "--sample-rate" in err
    audit = figures(run, "audit", "model.keras", "clips", "--sample-rate=8000", "--faults=gain,shift")
    assert audit["accuracy"]["value"] == 1 and audit["robustness"]["value"] == 0
    sounds = re.findall(r"audio/wav;base64,([^\"]+)", (tmp_path / "report.html").read_text(encoding="utf-8"))
    rate, samples = wavfile.read(io.BytesIO(base64.b64decode(sounds[0])))
    assert (rate, len(samples)) == (8000, 1000) and "UklGR" not in json.dumps(audit)


def test_a_table_takes_uneven_budgets_missing_values_and_classes(run):
    model = saved((2,), layers.Dense(1, "sigmoid"))
    model.set_weights([np.array([[0], [1.0]]), np.array([-20.0])])
    model.save("model.keras")
    heat = READINGS["<heat>"][:300]
    pd.DataFrame({"flow": READINGS.flow[:300], "heat": heat, "label": 1 * (heat > 20)}).to_csv("t.csv", index=False)
    audit = figures(run, "audit", "model.keras", "t.csv", "--eps=heat=-10%:1", "--attacked-classes=1", "--time-limit=0")
    assert audit["robustness"]["value"] == pytest.approx(((heat <= 20) | (0.9 * heat > 20)).mean())
    assert "gives NaN" in run("audit", "model.keras", "t.csv", "--missing=flow")[2]


@pytest.mark.parametrize(
    ("shape", "flags", "words"),
    [
        ((12, 3), [], "needs 3 columns"),
        ((None, 2), [], "--window"),
        ((2000, 2), [], "one input needs 2,000"),
        ((12, 2), ["--faults=frozen"], "'frozen'"),
        ((12, 2), ["--forecast=flow"], "--tolerance"),
        ((12, 2), ["--task=anomaly"], "--threshold"),
        ((100, 2), ["--threat=audio"], "--sample-rate"),
    ],
)
def test_bad_input_is_named(run, shape, flags, words):
    saved(shape, layers.GlobalAveragePooling1D(), layers.Dense(2, "softmax"))
    code, _, err = run("audit", "model.keras", "readings.csv", *flags)
    assert code == 2 and words in err


def test_a_forecast_may_have_its_columns_first_and_labels_of_minus_one_are_refused(run):
    READINGS.assign(flow=1.0, **{"<heat>": 5.0 + 1e-3 * READINGS.flow}).to_csv("level.csv", index=False)
    saved((12, 2), layers.Cropping1D((9, 0)), layers.Permute((2, 1)))
    flags = "--forecast=flow,<heat>", "--tolerance=0.1", "--faults=lag"
    assert figures(run, "sweep", "model.keras", "level.csv", *flags)["clean_accuracy"] == 1
    READINGS.assign(label=np.where(READINGS.flow > 0.99, -1, 1)).to_csv("signed.csv", index=False)
    saved((12, 2), layers.Dense(2))
    assert "--classes" in run("sweep", "model.keras", "signed.csv", "--task=anomaly", "--threshold=1")[2]


def test_readings_in_reverse_are_refused(run):
    saved((12, 2), layers.GlobalAveragePooling1D(), layers.Dense(2, "softmax"))
    READINGS[::-1].to_csv("readings.csv", index_label="time", date_format="%m/%d/%Y %H:%M")
    assert "newest reading first" in run("sweep", "model.keras", "readings.csv")[2]


def test_diagnose_names_a_shifted_stuck_or_resampled_channel():
    def windows(seed):
        return np.random.default_rng(seed).normal(size=(400, 48, 5)).cumsum(axis=1) * [1, 5, 0.1, 1, 1]

    shifted, stuck, slow = (windows(1) for _ in range(3))
    shifted[..., 1] += 30
    stuck[:, 30:, 2] = stuck[:, 29:30, 2]
    slow[:, 1:-1:2, 4] = (slow[:, :-2:2, 4] + slow[:, 2::2, 4]) / 2
    for cause, channel, requests in (("shifted", 1, shifted), ("stuck", 2, stuck), ("resampled", 4, slow)):
        found = kc.serving.diagnose(windows(0), requests)
        assert (found.cause, re.findall(r"Channel (\d)", found.fix)) == (cause, [str(channel)])
    assert [kc.serving.diagnose(windows(0), windows(seed)).cause for seed in range(2, 8)] == [None] * 6
    walk = np.sin(np.arange(9000)[:, None] / [300, 7]) + np.random.default_rng(0).normal(0, 0.1, (9000, 2))
    every = np.stack([walk[start : start + 24] for start in range(8900)])
    assert kc.serving.diagnose(every, every[400:500]).cause not in ("stuck", "resampled", "shifted")
    assert kc.serving.diagnose(windows(0), 255 * windows(1)).cause == "scale"
