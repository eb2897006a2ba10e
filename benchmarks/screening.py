"""Ways to spend a budget of gradients in adversarial training, compared at equal cost. TensorFlow only.

    python -m benchmarks.screening [--gradients N] [--seeds 0 1 2] [--test] [--fashion FOLDER] [RECIPE ...]

Fine-tunes DeepXplore's LeNet-5 on MNIST at L∞ 0.3. The standard attacks judge it, on 500 training images that are
held out, or with --test on the first 1,000 test images.
"""

import argparse
import gzip
import math
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import ops

import kerascov as kc
from benchmarks import shared
from benchmarks.common import timed
from kerascov._src.core import random, rows

BATCH = 50
HELD_OUT = 500


def random_start(inner):
    return inner.region.project(inner.region.draw(inner.x0, inner.keys), inner.x0)


class Plain(kc.AdversarialTraining):
    """The same number of steps in every batch, each of 2 / steps budgets."""

    def _perturb(self, inner, numbers):
        return inner.ascend(random_start(inner), self.steps, min(2 / self.steps, 1.25))


class Rising(kc.AdversarialTraining):
    """From 1 step to `steps` over the run."""

    def _perturb(self, inner, numbers):
        steps = ops.minimum(ops.floor(self._schedule.progress(self.optimizer.iterations) * self.steps) + 1, self.steps)
        return inner.ascend(random_start(inner), ops.cast(steps, "int32"), ops.minimum(2 / steps, 1.25))


class Share(kc.AdversarialTraining):
    """Every input takes one step; the half that `policy` picks takes four more."""

    policy = "random"

    def _perturb(self, inner, numbers):
        start, region = random_start(inner), inner.region
        gradient = inner.gradient(start)
        x = region.project(start + region.ascent(gradient), inner.x0)
        wrong = 1 - ops.sum(ops.softmax(inner.clean_logits) * ops.one_hot(inner.y, 10), axis=1)
        fol = rows.total((region.ascent(gradient) - (start - inner.x0)) * gradient) * wrong
        gini = 1 - ops.sum(ops.softmax(inner.clean_logits) ** 2, axis=1)
        lots = random.uniform(random.fold(inner.keys, 7))

        def pick(fol, gini, lots):
            n, seed = len(fol) // 2, int(lots[0] * 1e6)
            if self.policy in ("be_st", "km_st"):
                return kc.selection.be_st(fol, n) if self.policy == "be_st" else kc.selection.km_st(fol, n, seed=seed)
            return kc.selection.top({"fol": fol, "gini": gini, "random": lots}[self.policy], n)

        chosen = tf.ensure_shape(tf.numpy_function(pick, [fol, gini, lots], tf.int64), [None])
        x0, y, clean, keys = (tf.gather(t, chosen) for t in (inner.x0, inner.y, inner.clean_logits, inner.keys))
        part = type(inner)(inner.problem, region, x0, [], y, clean, keys)
        return tf.tensor_scatter_nd_update(x, chosen[:, None], part.ascend(tf.gather(x, chosen), 4, 0.4))


class TwoWarmSteps(kc.AdversarialTraining):
    """Two steps from the last perturbation, as a run of few epochs takes them."""

    def _remember(self, count, visits, known=None):
        return super()._remember(count, 3, known)


class NoisyFGSM(kc.AdversarialTraining):
    """N-FGSM (de Jorge et al.): noise of twice the budget, then one whole step that is not projected."""

    def _perturb(self, inner, numbers):
        x = inner.region.clip(inner.region.scaled(2.0).draw(inner.x0, inner.keys), inner.x0)
        return ops.stop_gradient(inner.region.clip(x + inner.region.ascent(inner.gradient(x)), inner.x0))


class PerturbedWeights(kc.AdversarialTraining):
    """AWP (Wu et al.): the update's gradient is taken where each kernel has moved 0.5% of its norm uphill."""

    def train_step(self, batch):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(self._attacked(batch, True))
        weights = self.trainable_variables

        def gradients():
            with tf.GradientTape() as tape:
                loss = self.compute_loss(x, y, self(x, training=True))
            return tape.gradient(loss, weights)

        pairs = [(w, g) for w, g in zip(weights, gradients(), strict=True) if len(w.shape) > 1]
        moves = [(w, 0.005 * g * tf.norm(w) / (tf.norm(g) + 1e-12)) for w, g in pairs]
        for weight, move in moves:
            weight.assign_add(move)
        uphill = gradients()
        for weight, move in moves:
            weight.assign_sub(move)
        self.optimizer.apply(uphill, weights)
        return {}


def share(policy):
    return type(f"Share_{policy}", (Share,), {"policy": policy})


# name: (trainer, its arguments, gradients per example with the update's own)
RECIPES = {
    **{f"pgd-{steps}": (Plain, {"steps": steps}, steps + 1) for steps in (1, 2, 3, 5)},
    **{f"rising-{steps}": (Rising, {"steps": steps}, (steps + 1) / 2 + 1) for steps in (3, 5, 7)},
    **{f"half-{policy}": (share(policy), {}, 4) for policy in ("random", "fol", "be_st", "km_st", "gini")},
    "warm": (kc.AdversarialTraining, {}, 2),  # the default: one step from the last perturbation
    "warm-averaged": (kc.AdversarialTraining, {"averaging": 0.99}, 2),
    "warm-awp": (PerturbedWeights, {}, 3),
    "warm-dataset": (kc.AdversarialTraining, {}, 2),
    "warm-trades": (kc.AdversarialTraining, {"method": "trades"}, 3),
    "warm-trades-1": (kc.AdversarialTraining, {"method": "trades", "beta": 1}, 3),
    "warm-2": (TwoWarmSteps, {}, 3),
    "trades": (kc.AdversarialTraining, {"method": "trades", "steps": 5}, 7),
    "fast": (kc.AdversarialTraining, {"method": "fast"}, 2),
    "n-fgsm": (NoisyFGSM, {}, 2),
}


def fashion(folder, part):
    def read(name, offset):
        return np.frombuffer(
            gzip.decompress((Path(folder) / f"{part}-{name}.gz").read_bytes()), np.uint8, offset=offset
        )

    return read("images-idx3-ubyte", 16).reshape(-1, 28, 28, 1) / np.float32(255), read("labels-idx1-ubyte", 8)


def run(name, seed, options):
    keras.utils.set_random_seed(seed)
    kind, arguments, price = RECIPES[name]
    if options.fashion:
        model, threat = kc.zoo.lenet(5), kc.Threat(0.1)
        (x, y), (x_test, y_test) = fashion(options.fashion, "train"), fashion(options.fashion, "t10k")
    else:
        model, threat = shared.deepxplore_lenet(5), kc.Threat(0.3)
        (x, y), (x_test, y_test) = shared.mnist("train"), shared.mnist()
    examples = int(options.gradients / price) // BATCH * BATCH
    order, epochs = np.random.permutation(len(x) - HELD_OUT), math.ceil(examples / (len(x) - HELD_OUT))
    if name.startswith("warm"):  # it needs inputs to return, so a small budget means fewer images
        epochs = max(epochs, 6)
    order = order[: examples // epochs]
    trainer = kind(model, threat, seed=seed, **arguments)
    trainer.compile()
    given = {"x": x[order], "y": y[order], "batch_size": BATCH}
    if name == "warm-dataset":
        given = {"x": tf.data.Dataset.from_tensor_slices((x[order], y[order])).shuffle(len(order)).batch(BATCH)}
    seconds, _ = timed(lambda: trainer.fit(**given, epochs=epochs, verbose=0))
    if options.test:
        print(f"Clean, on all test images: {np.mean(model.predict(x_test, verbose=0).argmax(1) == y_test):.2%}")
        result = kc.evaluate(model, x_test[:1000], y_test[:1000], threat)
    else:
        result = kc.evaluate(model, x[-HELD_OUT:], y[-HELD_OUT:], threat)
    figures = f"clean {result.clean_accuracy:.1%}  robust {result.robust_accuracy:.1%}"
    print(f"{name:<12} seed {seed}  {figures}  ({seconds:.0f} s)", *result.warnings, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--gradients", type=int, default=360_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--fashion", help="the folder of Fashion-MNIST's IDX files; trains from scratch at L∞ 0.1")
    options = parser.parse_args()
    for seed in options.seeds:
        for name in options.recipes:
            run(name, seed, options)
