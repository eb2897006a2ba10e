import json

import keras
import pytest

pytestmark = pytest.mark.long


def test_the_quick_demo_hardens_and_writes_the_model_and_the_report(run, tmp_path, fashion):
    code, out, err = run("demo", "--quick", "--json", "--out", tmp_path)
    assert code == 0, err
    figures, (x, y) = json.loads(out), (array[:100] for array in fashion[1])
    assert figures["after"]["robust_accuracy"] > figures["before"]["robust_accuracy"] + 0.1
    saved = keras.saving.load_model(tmp_path / "hardened.keras")
    assert (saved.predict(x, verbose=0).argmax(axis=1) == y).mean() == pytest.approx(figures["after"]["clean_accuracy"])
    assert "After: hardened LeNet-5" in (tmp_path / "report.html").read_text()


def test_an_unusable_folder_is_one_message(run, tmp_path):
    (tmp_path / "file").touch()
    code, _, err = run("demo", "--out", tmp_path / "file")
    assert (code, "is a file already" in err) == (2, True)
