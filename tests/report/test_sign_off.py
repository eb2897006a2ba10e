"""What the audit says of classes, slices and labels, and what it leads with."""

import csv
import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import kerascov as kc
from kerascov._src.report import slices, weak_classes
from tests import gallery

pytestmark = pytest.mark.long

BRIEF = {"plan": {"attacked": 20, "curve": 0, "fuzz": 0, "effort": 0}, "time_limit": None}
UNBOUNDED = kc.Threat(0.01, bounds=(-np.inf, np.inf))


def logistic(weights, bias):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
    model.set_weights([np.array(weights, float)[:, None], np.array([bias])])
    return model


@pytest.fixture(scope="module")
def points():
    return np.random.default_rng(0).normal(size=(500, 2)).astype("float32")


@pytest.mark.parametrize(("positives", "headline"), [(13, "It misses the class '1'"), (2, "No verdict")])
def test_a_model_that_never_finds_the_rare_class_does_not_hold_up(positives, headline, points):
    y = np.isin(np.arange(500), np.argsort(-points[:, 0])[:positives]).astype(int)
    report = kc.audit(logistic([0.1, 0.1], -5), points, y, UNBOUNDED, **BRIEF)
    assert report.verdict.startswith(headline) and "suspect" not in " ".join(report.advice)
    rare = report.classes.set_index("name").loc["1"]
    assert (rare.inputs, rare.clean, rare.ranked, rare.missed) == (positives, 0, positives > 2, positives > 2)
    assert "(x_val, y_val), report)" in report.to_markdown()


def test_the_verdict_names_a_class_that_falls_only_under_attack(points):
    y, plan = (points[:, 0] > 1).astype(int), BRIEF["plan"] | {"attacked": 500}
    report = kc.audit(logistic([3, 0], -3), points, y, UNBOUNDED.with_eps(0.8), plan=plan, time_limit=None)
    assert (
        f"class '1' from 100.0% down to {np.mean(points[y == 1, 0] > 1.8):.1%}, on {y.sum()} inputs" in report.verdict
    )


def test_a_class_that_was_as_bad_before_the_attack_has_not_fallen():
    shares = {"sound": (1, 1), "missed": (0.05, 0.05), "halved": (0.5, 0.075), "fallen": (1, 0.1)}
    rows = [weak_classes.ClassRow(name, 200, clean, 200, robust) for name, (clean, robust) in shares.items()]
    assert [row.name for row in weak_classes.fallen(rows)] == ["fallen", "halved"]


def test_slices_in_another_order_than_the_records_are_refused(points):
    frame, y = pd.DataFrame(points), (points[:, 0] > 0).astype(int)
    with pytest.raises(kc.InputError, match=r"slices.loc\[x.index\]"):
        kc.audit(logistic([3, 0], 0), frame, y, UNBOUNDED, slices=(frame > 0)[::-1], **BRIEF)


def test_a_model_that_loses_a_sixth_is_partly_robust_and_its_breaking_point_is_exact(points):
    y, threat = (points[:, 0] > 0).astype(int), UNBOUNDED.with_eps(0.2)
    plan = {"attacked": 500, "curve": 500, "fuzz": 0, "effort": 0}
    report = kc.audit(logistic([3, 0], 0), points, y, threat, plan=plan, time_limit=None)
    assert "The attack takes the class" not in report.verdict
    assert report.verdict.startswith("Partly robust") and "least sure" not in " ".join(report.advice)
    assert report.breaking_point == pytest.approx(np.median(np.abs(points[:, 0])), rel=0.02)
    curve = report.to_dict()["curve"]
    assert curve["robust_accuracy"] == pytest.approx([np.mean(abs(points[:, 0]) > e) for e in curve["eps"]], abs=0.005)


def test_a_class_that_only_fails_under_attack_is_found():
    rows = [weak_classes.ClassRow(str(c), 50, 0.95, 50, 0.9 if c else 0.1) for c in range(10)]
    assert not weak_classes.missed(rows) and [row.name for row in weak_classes.fragile(rows)] == ["0"]


def test_random_metadata_is_seldom_flagged():
    def flagged(rng):
        frame = pd.DataFrame({"site": rng.choice(list("abcdef"), 1000), "age": rng.normal(size=1000)})
        return bool(slices.weak_slices(frame, None, rng.random(1000) < 0.85).weak)

    assert np.mean([flagged(np.random.default_rng(seed)) for seed in range(200)]) <= 0.07


def test_slices_of_dates_ties_and_gaps():
    rows = np.arange(600)
    frame = pd.DataFrame(
        {
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rows, "D"),
            "debt": np.where(rows % 3, 0, rows),
            "id": [f"r{row}" for row in rows],
            "site": pd.array(np.where(rows % 7, "a", None), "string"),
        },
        index=rows % 5,
    )
    found = slices.weak_slices(frame, None, (rows >= 60) & (rows % 7 != 0))
    assert {one.slice for one, _ in found.weak[:2]} == {"day: 2024-01-01 to 2024-02-29", "site: missing"}
    assert found.too_few == 600
    debts = [frame.debt.to_numpy()[own] for column, _, own in slices._groups(frame) if column == "debt"]
    assert len(debts) > 2 and sum(0 in values for values in debts) == 1


@pytest.fixture(scope="module")
def darkened(trained, fashion):
    (x, y), rng = fashion[1], np.random.default_rng(0)
    dark = rng.random(1000) < 0.25
    x = np.where(dark[:, None, None, None], x * np.float32(0.05), x)
    frame = pd.DataFrame({"camera": np.where(dark, "=night", "day"), "age": rng.integers(90, size=1000)})
    report = kc.audit(trained, x, y, kc.Threat(0.01), slices=frame, **BRIEF)
    return report, dark, trained.predict(x, verbose=0).argmax(axis=1) == y


def test_a_darkened_slice_comes_first(darkened, tmp_path):
    report, dark, right = darkened
    first = report.slices.iloc[0]
    assert (first.slice, first.inputs, first.accuracy) == ("camera: =night", dark.sum(), right[dark].mean())
    assert first.rest == right[~dark].mean() and report.slices.column[1] == "brightness"
    assert (first.low, first.high) == pytest.approx(stats.binomtest(right[dark].sum(), dark.sum()).proportion_ci())
    assert all(dark[int(name[1:])] and not right[int(name[1:])] for name in first.wrong)
    assert "age" not in report.slices.column.tolist() and "weak on the slice “camera: =night”" in report.to_html()
    assert (
        next(csv.DictReader(report.save(tmp_path / "s.csv", "slices").read_text().splitlines()))["value"] == "'=night"
    )


def test_slices_must_fit_the_data(toy):
    with pytest.raises(kc.InputError, match="3 rows, but there are 20 inputs"):
        kc.audit(toy, np.full((20, 2), 0.5), None, kc.Threat(0.1), slices={"site": list("abc")})


def test_flipped_labels_come_first(shared, tmp_path):
    model, (x, y), rng = shared.deepxplore_lenet(), shared.mnist(), np.random.default_rng(0)
    flipped, y = rng.choice(10_000, 100, replace=False), y.copy()
    y[flipped] = (y[flipped] + rng.integers(1, 10, 100)) % 10
    report = kc.audit(model, x, y, kc.Threat(0.01), **BRIEF)
    assert np.isin(flipped, report.suspect_labels["index"][:150]).mean() >= 0.9
    assert "Some labels may be wrong" in report.to_html()


def test_suspects_are_ranked_by_their_margin(darkened, trained, fashion, tmp_path):
    (report, dark, right), (x, y) = darkened, fashion[1]
    suspects = report.suspect_labels
    chances = trained.predict(np.where(dark[:, None, None, None], x * np.float32(0.05), x), verbose=0)
    margins = chances[np.arange(1000), y] - chances.max(axis=1)
    assert sorted(suspects["index"]) == np.flatnonzero(~right).tolist() and suspects.margin.is_monotonic_increasing
    assert suspects.margin.to_numpy() == pytest.approx(margins[suspects["index"]], abs=1e-4)
    saved = pd.read_csv(report.save(tmp_path / "s.csv", "suspect_labels"))
    assert saved["index"].tolist() == suspects["index"].tolist()


def test_the_page_of_a_thousand_classes_of_photographs_stays_small():
    rng = np.random.default_rng(0)
    model = gallery.sequential(
        (224, 224, 3), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1000, "softmax")
    )
    x, names = rng.random((40, 224, 224, 3), "float32"), [f"class {number} of a long list" for number in range(1000)]
    y = np.where(np.arange(40) < 25, model.predict(x, verbose=0).argmax(axis=1), np.arange(40))
    threats = [kc.Threat(0.5), kc.threats.Occlusion(0.9), kc.threats.Corruptions(["darkness", "contrast"], 5)]
    report = kc.audit(model, x, y, threats, class_names=names, **BRIEF)
    page = report.compare(report).to_html()
    assert len(page.encode()) < 5e6 and page.count("<img") > 80 and "Too few inputs to rank" in page


def test_format_version_4_opens_and_pairs():
    frozen = Path(__file__).with_name("audit_v4.json")
    loaded, stored = kc.Audit.load(frozen), json.loads(frozen.read_text())
    assert loaded.slices.slice[0] == "site: b" and loaded.breaking_point == stored["curve"]["breaking_point"]
    assert loaded.suspect_labels["index"].tolist() == stored["suspects"]["ranked"]["index"]
    assert loaded.compare(loaded).changes.lost.eq(0).all()
    oldest = kc.Audit.load(frozen.with_name("audit_v1.json"))
    assert oldest.slices.empty and oldest.suspect_labels.empty and oldest.compare(oldest).worse is False
    assert oldest.to_markdown().startswith("### Audit of")


def test_a_narrow_range_keeps_its_ends_and_a_column_of_single_values_is_named(points):
    latitude, y = 52.5 + points[:, 1].astype(float) / 1000, (points[:, 0] > 0) ^ (points[:, 1] > 1.3)
    metadata = {"latitude": latitude, "day": [f"{at % 28 + 1}/{at % 11 + 1}/2024" for at in range(500)]}
    with pytest.warns(kc.KerascovWarning, match="column 'day' have fewer than 10 inputs"):
        report = kc.audit(logistic([3, 0], 0), points, y.astype(int), UNBOUNDED, slices=metadata, **BRIEF)
    ends = list(map(float, report.slices.value[0].split(" to ")))
    assert ends == pytest.approx(np.sort(latitude)[[-50, -1]], abs=1e-5)
