"""The main calls against the bare passes that they count, on either backend and any device. Nothing is downloaded."""

import keras
import numpy as np

import kerascov as kc
from benchmarks.common import race, report


def bare_passes(model, batch, on_gpu):
    """The forward pass and the input gradient of one batch that stays on the device, in the backend's own terms."""
    if keras.backend.backend() == "jax":
        import jax

        def total(weights, x):
            return model.stateless_call(*weights, x, training=False)[0][:, 0].sum()

        weights = [[v.value for v in group] for group in (model.trainable_variables, model.non_trainable_variables)]
        x, passes = jax.device_put(batch), [jax.jit(total), jax.jit(jax.grad(total, 1))]
        return [lambda run=run: run(weights, x) for run in passes], jax.block_until_ready
    import tensorflow as tf

    def total(x):
        return tf.reduce_sum(model(x, training=False)[:, 0])

    x, passes = tf.constant(batch), [total, lambda x: tf.gradients(total(x), x)[0]]
    passes = [tf.function(run, jit_compile=on_gpu) for run in passes]
    return [lambda run=run: run(x) for run in passes], np.asarray


def compare(name, model, count, batch_size, on_gpu):
    x = np.random.default_rng(0).random((count, *model.input_shape[1:]), "float32")
    y, size = model.predict(x, batch_size, verbose=0).argmax(1), {"batch_size": batch_size}
    (forward, gradient), wait = bare_passes(model, x[:batch_size], on_gpu)
    tracker, threat = kc.coverage.Tracker(model, **size).adapt(x), kc.Threat(1e-4)  # too small to end an attack early
    works = {
        "six criteria": lambda: tracker.reset().update(x for _ in range(8)).result(),
        "PGD-20": lambda: kc.attacks.PGD(threat, 20)(model, x, y, **size),
        "evaluate": lambda: kc.evaluate(model, x, y, threat, "quick", **size),
        "FOL-Fuzz": lambda: kc.fuzzing.FOLFuzz(threat)(model, x, y, budget=6 * count, verbose=False, **size),
    }
    for work, run in works.items():
        cost = run().cost
        passes = [gradient] * round(cost.backward / batch_size)
        passes += [forward] * max(round((cost.forward - cost.backward) / batch_size), 0)

        def bare(passes=passes):
            for one in passes:
                last = one()
            wait(last)

        wait(forward()), wait(gradient())
        seconds = race({"ours": run, "bare": bare}, 3, warm_up=False)
        note = f"{cost.passes / seconds['ours']:,.0f} passes a second"
        report(f"{name}, {work}: time / bare passes", seconds["ours"] / seconds["bare"], note=note)


def bench_gpu():
    devices = keras.distribution.list_devices() if keras.backend.backend() == "jax" else tensorflow_devices()
    on_gpu = any("gpu" in device.lower() for device in devices)
    print(f"{keras.backend.backend()} on {devices[-1]}" + ("" if on_gpu else ": no GPU, so the sizes are small"))
    keras.utils.set_random_seed(0)
    compare("LeNet-5", kc.zoo.lenet(5), *((32_768, 4096) if on_gpu else (512, 256)), on_gpu)
    compare("ResNet-20", kc.zoo.resnet(20), *((4096, 512) if on_gpu else (16, 16)), on_gpu)


def tensorflow_devices():
    import tensorflow as tf

    return [device.name for device in tf.config.list_logical_devices()]
