import os
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_offline_and_draws(path, tmp_path):
    notebook = nbformat.read(path, 4)
    (settings,) = (cell for cell in notebook.cells if "\nSHARE = 1 " in cell.source)
    settings.source = settings.source.replace("\nSHARE = 1 ", "\nSHARE = 0.05 ")
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    client = nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.execute(env=environment | {"PYTHONPATH": str(ROOT)})
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
