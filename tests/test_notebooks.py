import os
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client import KernelManager

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def kernel():
    """One for all, since importing TensorFlow takes a third as long as a notebook."""
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    manager.start_kernel(env=environment | {"PYTHONPATH": str(ROOT)})
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_offline_and_draws(path, kernel, tmp_path):
    notebook = nbformat.read(path, 4)
    (settings,) = (cell for cell in notebook.cells if "\nSHARE = 1 " in cell.source)
    settings.source = settings.source.replace("\nSHARE = 1 ", "\nSHARE = 0.05 ")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd {tmp_path}"))
    client = nbclient.NotebookClient(notebook, kernel, timeout=600)
    client.execute()
    client.kc.stop_channels()
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
