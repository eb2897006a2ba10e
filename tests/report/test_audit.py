import csv
import dataclasses
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src.report import planner, wording
from kerascov._src.report.record import upgrade
from kerascov._src.report.sections import Section
from kerascov._src.report.stages import Stages
from kerascov._src.search.attacks import loop
from kerascov._src.search.evaluation.evaluate import Evaluator
from tests import gallery

pytestmark = pytest.mark.long

THREAT = kc.Threat(0.03)
PLAN = {"attacked": 60, "curve": 20, "fuzz": 100, "effort": 1, "checks": 0}
BRIEF = {"attacked": 10, "curve": 0, "fuzz": 0, "effort": 0}
HOSTILE = ["<script>document.title='run'</script>", "=1+1", *"cdefghij"]


@pytest.fixture(scope="module")
def report(trained, fashion):
    (x, _), (x_test, y_test) = fashion
    names = {"class_names": HOSTILE, "input_names": [f'@"><img src=x>{"long" * 20}{i}' for i in range(1000)]}
    return kc.audit(trained, x_test, y_test, THREAT, reference=x[:500], plan=PLAN, time_limit=None, **names)


def test_its_figures_are_those_of_the_separate_tools(report, trained, fashion):
    (x, _), (x_test, y_test) = fashion
    record, wrong = report.to_dict(), trained.predict(x_test, verbose=0).argmax(axis=1) != y_test
    assert report.clean_accuracy == np.mean(~wrong)
    assert record["coverage"]["scores"] == pytest.approx(dict(kc.coverage.measure(trained, x_test, x[:500])), abs=0.01)
    assert record["surprise"]["median"] == pytest.approx(np.median(kc.surprise.score(trained, x_test, x[:500])), 1e-4)
    order = np.argsort(-kc.selection.deep_gini(trained, x_test))
    assert record["priority"]["apfd"]["DeepGini"] == pytest.approx(kc.coverage.apfd(order, wrong), abs=1e-4)
    assert record["priority"]["ranked"]["input"][0].endswith(f"long{order[0]}")
    found = record["robustness"]
    assert found["robust"] == found["correct"] - sum(stage["broken"] for stage in found["stages"]) > 0
    assert sum(row["robust"] * row["attacked"] for row in record["classes"]) == pytest.approx(found["robust"])
    assert "of 60 are still right" in report.verdict


@pytest.mark.numerical
@pytest.mark.slow_on_jax
def test_it_finds_a_linear_models_exact_robust_accuracy_and_repeats_from_its_plan(toy):
    x = np.random.default_rng(0).uniform(0.2, 0.8, (200, 2)).astype("float32")
    w, b = toy.get_weights()
    logits, y = x @ w + b, (x @ w + b).argmax(axis=1)
    gaps = logits.max(axis=1, keepdims=True) - logits - 0.1 * np.abs(w.T[y, :, None] - w).sum(axis=1)
    first = kc.audit(toy, x, y, kc.Threat(0.1), plan={"effort": 2, "checks": 0, "fuzz": 0}, time_limit=3600)
    assert first.robust_accuracy == np.mean((gaps >= 0).all(axis=1))
    again = kc.audit(toy, x, y, kc.Threat(0.1), plan=first.plan, time_limit=None)
    assert all(first.to_dict(True)[part] == again.to_dict(True)[part] for part in ("robustness", "gallery", "curve"))


def test_what_time_cuts_short_is_undecided(trained, fashion):
    with pytest.warns(kc.KerascovWarning, match="stopped early"):
        cut = kc.audit(trained, *fashion[1], THREAT, time_limit=0)
    assert np.isnan(cut.robust_accuracy) and cut.undecided == cut.to_dict()["robustness"]["correct"]
    assert cut.verdict.startswith("No verdict")
    assert "Time ran out" in cut.to_html()


def test_little_time_makes_the_sample_smaller_and_not_the_attacks_weaker(toy, monkeypatch):
    x = np.random.default_rng(0).uniform(0.2, 0.8, (500, 2)).astype("float32")
    attack, options = Evaluator.attack, {"plan": {"curve": 0, "fuzz": 0, "certified": 0, "checks": 0}}

    def one_block(self, state, attacks, *arguments, **given):
        attack(self, state, attacks, *arguments, **given)
        if attacks == 4:
            monkeypatch.setattr(planner.Planner, "spare", lambda _: 0)

    monkeypatch.setattr(Evaluator, "attack", one_block)
    monkeypatch.setattr(planner.Planner, "seconds", lambda *_: 1)
    monkeypatch.setattr(planner.Planner, "spare", lambda _: 30)
    hurried = kc.audit(toy, x, threat=THREAT, time_limit=1e6, **options)
    assert (hurried.plan["effort"], hurried.undecided) == (4, 0) and 60 <= hurried.plan["attacked"] < 100
    monkeypatch.undo()
    assert (
        hurried.robust_accuracy == kc.audit(toy, x, threat=THREAT, plan=hurried.plan, time_limit=None).robust_accuracy
    )


@pytest.mark.parametrize(
    ("spoil", "bounds", "message"),
    [
        (lambda x, y: (x - 3, y), (-3, -2), r"with pixels from 0 to 1\."),
        (lambda x, y: (x, (y + 1) % 10), (0, 1), "label 0 as 9, 1 as 0"),
        (lambda x, y: (x, y[::-1]), (0, 1), "No common scaling"),
    ],
)
def test_near_chance_it_says_what_would_fit(spoil, bounds, message, trained, fashion):
    with pytest.warns(kc.KerascovWarning, match=message):
        found = kc.audit(trained, *spoil(*fashion[1]), kc.Threat(0.03, bounds=bounds), plan=BRIEF)
    assert found.verdict.startswith("Check the data")


@pytest.mark.parametrize("build", [gallery.inputs_and_heads, gallery.own_threshold, gallery.subclassed])
def test_other_models_and_unlabelled_data(build):
    case = gallery.case(build)
    found = kc.audit(case.judged, case.x, threat=kc.Threat(0.3), plan=BRIEF)
    assert "No labels were given" in found.to_html()
    assert found.to_dict(examples=True)["gallery"]


def test_files_round_trip_and_names_stay_text(report, tmp_path):
    loaded = kc.Audit.load(report.compare(report).save(tmp_path / "audit.json", examples=True))
    assert loaded.to_html() == report.compare(report).to_html()
    assert "<script" not in loaded.to_html() + loaded._repr_html_()
    rows = list(csv.DictReader(report.save(tmp_path / "inputs.csv").open()))
    assert {row["input"][:2] for row in rows} == {"'@"}
    assert "'=1+1" in {row["label"] for row in rows}


def test_audits_that_cannot_be_compared_say_so(report):
    other = report.to_dict()
    other["settings"]["threat"]["eps"] = 0.5
    assert "different threats" in report.compare(kc.Audit(upgrade(other))).warnings[-1]


def test_format_version_1_opens_and_others_are_refused(tmp_path):
    frozen = Path(__file__).with_name("audit_v1.json")
    stored, loaded = json.loads(frozen.read_text()), kc.Audit.load(frozen)
    assert (loaded.robust_accuracy, loaded.plan) == (stored["robust_accuracy"], stored["settings"]["plan"])
    for change, message in (({"version": 99}, "Upgrade"), ({"robustness": {}}, "damaged")):
        (tmp_path / "other.json").write_text(json.dumps(stored | change))
        with pytest.raises(kc.InputError, match=message):
            kc.Audit.load(tmp_path / "other.json")


def test_format_version_2_opens():
    loaded = kc.Audit.load(Path(__file__).with_name("audit_v2.json"))
    assert loaded.threats.index.tolist() == ["linf", "corruptions", "occlusion"] and "darkness" in loaded.to_html()
    assert kc.Audit.load(Path(__file__).with_name("audit_v1.json")).compare(loaded).to_html().count("no further threat")


def test_format_version_3_opens():
    loaded = kc.Audit.load(Path(__file__).with_name("audit_v3.json"))
    assert list(loaded.metrics) == ["mae", "max_error"] and loaded.features.feature.tolist() == ["rooms", "age"]
    assert "Columns that matter" in loaded.to_html()


def test_further_threats_have_the_figures_of_the_separate_tools(trained, fashion):
    (x, y), faded = (array[:60] for array in fashion[1]), kc.threats.Corruptions("contrast", (1, 5))
    threats = [kc.Threat(1e-4), faded, kc.threats.Occlusion(0.5)]
    found = kc.audit(trained, x, y, threats, plan=BRIEF, time_limit=3600)
    mean = x.mean(axis=(1, 2), keepdims=True)
    right = np.array([np.argmax(trained(mean + gain * (x - mean)), axis=1) == y for gain in (1, 0.75, 0.15)])
    rows = found.threats.loc[["corruptions", "occlusion"]]
    assert rows.mean_accuracy["corruptions"] == pytest.approx(right[1:].mean())
    assert rows.robust_accuracy.tolist() == [
        right.all(0).mean(),
        kc.evaluate(trained, x, y, threats[2]).robust_accuracy,
    ]
    assert found.robust_accuracy == found.threats.robust_accuracy["linf"] and found.plan["occlusion"] == 60
    assert found.verdict.startswith("Partly robust: it fails under corruptions and") and "contrast 5" in found.verdict
    assert "under patch at top" in found.to_html() and "kc.threats.Occlusion(size=0.5)" in found.to_html()
    with pytest.warns(kc.KerascovWarning, match="stopped early|too little time"):
        cut = kc.audit(trained, x, y, threats, time_limit=0)
    assert cut.threats.index.tolist() == ["linf"] and "too little time for the threat" in " ".join(cut.warnings)


def test_the_page_in_a_browser(report, tmp_path):
    browser_path = os.environ.get("KERASCOV_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("needs Chromium on PATH, or KERASCOV_BROWSER")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, asked = playwright.chromium.launch(executable_path=browser_path).new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        for name, shown in (("one.html", report), ("two.html", report.compare(report))):
            page.goto(shown.save(tmp_path / name).as_uri())
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert width < 1000 or name == "two.html" or page.locator("header").bounding_box()["height"] < 760
            assert page.locator("h1").bounding_box()["y"] < 120
            assert page.evaluate("[...document.images].every(image => image.naturalWidth == 28)")
            assert page.locator(".findings li:has(img)").count() == 3
            assert page.locator("header pre", has_text="kc.harden").count() == 1
            assert "Coverage by layer" not in page.inner_text("body")
            page.emulate_media(media="print")
            assert "Coverage by layer" in page.inner_text("body")
            page.emulate_media(media="screen")
            assert HOSTILE[0] in page.inner_text("body")
            assert page.title() == "Audit of lenet1"
    assert all(url.endswith(".html") or url.startswith("data:") for url in asked)


@pytest.mark.parametrize(("eps", "tick"), [(0.1, "0.15"), (8 / 255, "12/255")])
def test_ticks_are_written_as_the_budget_was(eps, tick):
    record = SimpleNamespace(settings=SimpleNamespace(threat={"eps": eps, "norm": "linf", "space": {"bounds": [0, 1]}}))
    assert wording.budget(record, 1.5 * eps) == tick


def test_a_model_that_is_nan_outside_its_bounds_and_cannot_be_fuzzed_is_audited(monkeypatch):
    def refuse(*_, **__):
        raise kc.InputError("no second derivative")

    monkeypatch.setattr(kc.fuzzing.FOLFuzz, "strategy", refuse)
    model, x = gallery.sequential((3,), keras.layers.Lambda(keras.ops.log)), gallery.uniform(3) + 1
    options = {"threat": kc.Threat(0.03, bounds=(1, 2)), "plan": BRIEF | {"fuzz": 20}, "time_limit": None}
    with pytest.warns(kc.KerascovWarning, match="chance"):
        record = kc.audit(model, x, x.argmin(axis=1), **options).to_dict()
    assert (record["clean_accuracy"], record["labels"], record["fuzz"]) == (0, "given", None)
    record = kc.audit(model, x, **options).to_dict()
    assert record["labels"] == "predicted" and "The fuzzer was left out: no second derivative" in record["notes"]


@pytest.mark.parametrize("eps", [0.03, 1])
def test_only_an_audit_with_survivors_fuzzes(toy, eps):
    report = kc.audit(toy, POINTS, threat=kc.Threat(eps), plan=BRIEF | {"fuzz": 40}, time_limit=None)
    assert (report.robust_accuracy > 0) == (report.to_dict()["fuzz"] is not None) == (eps < 1)
    assert report.plan["fuzz"] == 40  # or a hardened model's audit with this plan would not fuzz either


POINTS = np.random.default_rng(0).uniform(0.2, 0.8, (60, 2)).astype("float32")


def test_an_error_names_the_users_row(toy):
    x = POINTS.copy()
    x[41, 1] = 7
    with pytest.raises(kc.InputError, match="input 41,"):
        kc.audit(toy, x, threat=THREAT)


def test_ctrl_c_during_the_curve_ends_the_audit_and_keeps_the_verdict(toy, monkeypatch):
    stretch = loop._Loop._advance_all

    def interrupted(self, *arguments):
        if isinstance(self.attack, kc.attacks.FMN):
            raise KeyboardInterrupt
        stretch(self, *arguments)

    expected = kc.evaluate(toy, POINTS, None, THREAT, "quick").robust_accuracy
    monkeypatch.setattr(loop._Loop, "_advance_all", interrupted)
    cut = kc.audit(toy, POINTS, threat=THREAT)
    assert (cut.stop_reason, cut.plan["fuzz"]) == ("interrupted", 0) and cut.status != "passed"
    assert cut.undecided / 60 == pytest.approx(expected) and f"With them it is {expected:.1%}" in cut.verdict


def test_effort_0_stays_0_and_the_cost_counts_every_pass(toy):
    rows = []

    class Counting(keras.Layer):
        def call(self, x):
            import tensorflow as tf

            with tf.control_dependencies([tf.numpy_function(lambda x: rows.append(len(x)), [x], [])]):
                return tf.identity(x)

    model = keras.Sequential([keras.Input((2,)), Counting(), toy])
    options = {"threat": THREAT, "plan": {"effort": 0, "curve": 20, "fuzz": 100, "checks": 1}, "batch_size": 1}
    kc.audit(model, POINTS[:2], **options | {"plan": BRIEF})  # examines the model
    rows.clear()
    report = kc.audit(model, POINTS[:2], **options)
    assert report.plan["effort"] == 0 and report.cost.forward == pytest.approx(sum(rows), rel=0.05)


def test_a_part_that_does_not_fit_is_left_out_with_a_note(toy, monkeypatch):
    monkeypatch.setitem(planner._SHARES, "curve", 1e-12)
    report = kc.audit(toy, POINTS, threat=THREAT, plan={"effort": 0, "fuzz": 0, "checks": 0}, time_limit=3600)
    assert report.plan["curve"] == 0 and "too little time for the part 'curve'" in report.to_dict()["notes"][-1]


@pytest.fixture
def close_calls():
    @dataclasses.dataclass(frozen=True)
    class CloseCalls(Section):
        key, title, template = "close_calls", "Close calls", "<p>{{ section.inputs }} are close.</p>"

        inputs: int

        @classmethod
        def of(cls, stages: Stages):
            return cls(np.sum(np.abs(stages.clean.margin) < 0.3))

    CloseCalls.of.__annotations__["return"] = CloseCalls | None  # a local class cannot be named in a string
    yield
    CloseCalls.__bases__ = (type("NoSection", (), {}),)


def test_a_section_is_added_by_defining_it(close_calls, trained, fashion, tmp_path):
    x, y = (array[:60] for array in fashion[1])
    chances = trained.predict(x, verbose=0)
    margins = chances[np.arange(60), y] - np.where(np.eye(10, dtype=bool)[y], 0, chances).max(axis=1)
    path = kc.audit(trained, x, y, kc.Threat(1e-4), plan=BRIEF, time_limit=None).save(tmp_path / "audit.json")
    page = kc.Audit.load(Path(__file__).with_name("audit_v1.json")).compare(kc.Audit.load(path)).to_html()
    assert f"<p>{np.sum(np.abs(margins) < 0.3)} are close.</p>" in page and "This audit has none." in page
