import re

import keras
import pytest
from typer.testing import CliRunner

from kerascov import cli


def test_the_quick_demo_hardens_and_saves_the_model(tmp_path, fashion):
    result = CliRunner().invoke(cli.app, ["demo", "--quick", "--out", str(tmp_path)], catch_exceptions=False)
    clean, robust = (
        [float(share) for share in re.findall(r"([\d.]+)%", re.search(f"│ {row}.*", result.output)[0])]
        for row in ("Clean accuracy", "Robust accuracy")
    )
    assert robust[1] > robust[0] + 10
    x, y = (array[:100] for array in fashion[1])
    saved = keras.saving.load_model(tmp_path / "hardened.keras")
    assert 100 * (saved.predict(x, verbose=0).argmax(axis=1) == y).mean() == pytest.approx(clean[1])


def test_an_unusable_folder_is_one_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr("sys.argv", ["kerascov", "demo", "--out", str(tmp_path / "file")])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 2
    assert "output folder" in capsys.readouterr().err
