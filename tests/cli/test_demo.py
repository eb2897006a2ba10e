import json

import keras
import pytest

pytestmark = pytest.mark.long


def test_the_quick_demo_shows_the_whole_loop_with_true_figures(run, tmp_path, fashion):
    code, out, err = run("demo", "--quick", "--json", "--out", tmp_path)
    assert code == 0, err
    figures, (x, y) = json.loads(out), (array[:100] for array in fashion[1])
    before, after = figures["before"], figures["after"]
    assert len(figures["neuron_coverage"]) == 6 and all(0 < share < 1 for share in figures["neuron_coverage"])
    assert after["robust_accuracy"] > before["robust_accuracy"]
    assert figures["comparison"] in ("inconclusive", "failed")  # ten images of a class cannot rule out a loss
    saved = keras.saving.load_model(tmp_path / "hardened.keras")
    right = saved.predict(x, verbose=0).argmax(axis=1) == y
    assert after["certified_accuracy"] <= right[:2].mean()
    assert right.mean() == pytest.approx(after["clean_accuracy"]) == figures["clean_requests"]["truth"]
    for requests in (figures["clean_requests"], figures["noisy_requests"]):
        assert requests["interval"][0] <= requests["truth"] <= requests["interval"][1]
    assert "After: hardened LeNet-5" in (tmp_path / "report.html").read_text()


def test_an_unusable_folder_is_one_message(run, tmp_path):
    (tmp_path / "file").touch()
    code, _, err = run("demo", "--out", tmp_path / "file")
    assert (code, "is a file already" in err) == (2, True)
