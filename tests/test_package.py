import subprocess
import sys
from importlib import resources

import numpy as np

import kerascov as kc


def test_import_and_help_load_no_framework():
    program = """
import sys, kerascov, kerascov.cli
kerascov.cli.app(["demo", "--help"], standalone_mode=False)
print("loaded:", sorted({"tensorflow", "keras", "jax"} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "--quick" in output
    assert "loaded: []" in output


def test_every_exported_name_exists():
    for name in kc.__all__:
        value = getattr(kc, name)
        assert all(hasattr(value, inner) for inner in getattr(value, "__all__", ()))


def test_the_packaged_sample_is_small_credited_and_balanced(fashion):
    folder = resources.files("kerascov._src.studies.zoo") / "data"
    assert len((folder / "fashion_mnist_sample.npz").read_bytes()) < 4_000_000
    assert "Zalando SE" in (folder / "NOTICE").read_text()
    (x, y), (x_test, y_test) = fashion
    assert (x.shape, x_test.shape, x.min(), x.max()) == ((7000, 28, 28, 1), (1000, 28, 28, 1), 0, 1)
    assert np.bincount(y).min() > 600
    assert np.bincount(y_test).min() > 80
