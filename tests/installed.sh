#!/usr/bin/env bash
# Builds the wheel from the last commit, by way of a git URL, and runs an audit from it in a clean environment.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
"${PYTHON:-python3}" -m venv env
export PIP_DISABLE_PIP_VERSION_CHECK=1
env/bin/pip wheel --quiet --no-deps "git+file://$checkout"
(env/bin/pip install --quiet uv && env/bin/uv pip install --quiet --python env/bin/python kerascov-*.whl) ||
    env/bin/pip install --quiet kerascov-*.whl
TF_CPP_MIN_LOG_LEVEL=3 env/bin/python - <<'PYTHON'
import keras
import numpy as np
import kerascov as kc

keras.utils.set_random_seed(1)
(x, y), (x_test, y_test) = kc.zoo.fashion_mnist_sample()
model = kc.zoo.lenet(1)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, epochs=5, verbose=0)
model.save("model.keras")
np.savez("data.npz", x=x_test, y=y_test)
PYTHON
env/bin/kerascov audit model.keras data.npz --plan attacked=100,curve=20,fuzz=100,effort=0 --require "balanced_accuracy>=0.1"
grep -q "Weakest classes" report.html
