import gc
import os
import random
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off on older CPUs, where training then takes twice as long
os.environ.setdefault("RAY_worker_niceness", "0")  # or they starve beside the other test processes
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling takes longer than running here
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# XLA's plainer code generator compiles in half the time. A version that lacks the flag would abort.
if os.environ.get("KERAS_BACKEND") == "jax" and version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each take every core slow one another down
    for pool in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(pool, "1")

import keras
import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis.internal.conjecture import providers

import kerascov as kc
from kerascov import cli

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    # Each traced operation records the Python stack for its error messages, and pytest's stack is deep.
    tf_stack.extract_stack = lambda stacklevel=1, stack=tf_stack.extract_stack(): stack  # noqa: B008

    # A second device can only be added before the first operation.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

# Tracing makes millions of objects, and the collector would scan the frameworks' own again and again.
gc.freeze()
gc.set_threshold(50_000)

# Hypothesis also draws numbers that it finds in our imported modules, so its fixed draws would move with every edit.
providers._get_local_constants = lambda: providers._local_constants
PHASES = set(Phase) - {Phase.explain}  # which would build a hundred more models
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None, phases=PHASES)
settings.register_profile("search", settings.get_profile("quick"), derandomize=False, print_blob=True)
settings.load_profile("quick")

WALK_THROUGHS = {"cli", "report", "truth"} | {
    f"test_{name}.py" for name in ("docs", "docstrings", "pretrained", "support", "valid_failures")
}


def pytest_runtest_setup(item):
    """Keras draws initial weights from these, so a test's models do not depend on which tests ran before it."""
    random.seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True)
def no_autotuner(request, monkeypatch):
    """Freeing a tf.data iterator waits for its autotuner, which sleeps for up to a minute."""
    if keras.backend.backend() == "tensorflow" and "autotuned" not in request.keywords:
        options = tf.data.Options()
        options.autotune.enabled = False
        monkeypatch.setattr(tf.data.Dataset, "_apply_debug_options", lambda dataset: dataset.with_options(options))


@pytest.fixture(scope="module", autouse=True)
def graph_optimiser(request):
    """Tests that run many graphs once each spend a fifth of their time in Grappler. All others keep it on."""
    path = request.path.relative_to(Path(__file__).parent)
    if keras.backend.backend() == "tensorflow":
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": path.parts[0] in WALK_THROUGHS})


@pytest.fixture(scope="session")
def shared():
    """The module `benchmarks.shared`: real data and other people's models."""
    from benchmarks import shared

    if not shared.DATA.is_dir():
        pytest.skip("needs the third-party data and models; set KERASCOV_DATA to their folder")
    return shared


@pytest.fixture(scope="session")
def fashion():
    """(x_train, y_train), (x_test, y_test), read-only so that a write to the caller's arrays fails."""
    splits = kc.zoo.fashion_mnist_sample()
    for array in keras.tree.flatten(splits):
        array.flags.writeable = False
    return splits


@pytest.fixture(scope="session")
def trained():
    """A LeNet-1 after two epochs on the sample's first 4,096 images. Shared: do not change it."""
    model = kc.zoo.lenet(1)
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    with np.load(os.path.join(os.path.dirname(__file__), "lenet1_fashion.npz")) as weights:
        model.set_weights(list(weights.values()))
    return model


@pytest.fixture(scope="session")
def toy():
    """The linear three-class model of the worked examples; its seed is (0.6, 0.4), of class 0."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, activation="softmax")])
    model.set_weights([np.array([[2, -1, 0], [-1, 1, 2]], "float32"), np.array([0, 0, -0.5], "float32")])
    return model


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command line, and returns (exit code, stdout, stderr)."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["kerascov", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
