"""Guards and their diagnoses."""

import base64
import tempfile
from collections import Counter

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report


def one_nan(x):
    x = x.copy()
    x[:, 5, 5, 0] = np.nan
    return x


def measure(name, model, train, test, must, others, rounds):
    def rejected(guarded, x):
        return 1 - guarded.predict(x, batch_size=100, verbose=0)["accepted"].mean()

    held_out, unseen = np.split(test, 2)
    guarded = kc.serving.guard(model, train, 0.01, held_out=held_out)
    print(f"{name}: false alarms at 1% (0.5% to 2%) on {len(unseen):,} unseen rows: {rejected(guarded, unseen):.2%}")
    print(f"  with limits set on training inputs instead: {rejected(kc.serving.guard(model, train), unseen):.2%}")
    for label, spoil in (must | {"one NaN": one_nan} | others).items():
        target = "" if label in others else " (at least 99%)"
        print(f"  rejected, {label}{target}: {rejected(guarded, spoil(unseen[:500])):.1%}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        signatures = tf.saved_model.load(str(kc.serving.export(guarded, folder))).signatures
    batch = tf.constant(unseen[:32])
    seconds = race({key: lambda key=key: signatures[key](batch) for key in ("serving_default", "guarded")}, rounds)
    ratio, note = seconds["guarded"] / seconds["serving_default"], f"{1000 * seconds['guarded']:.1f} ms"
    report(f"{name}, batch 32: guarded export / plain export", ratio, at_most=1.15, note=note)


def share_rejected(guarded, x):
    return 1 - guarded.predict_on_batch(keras.tree.map_structure(tf.constant, x))["accepted"].mean()


def trained_on(inputs, features, x, y):
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(16, "relu")(features)))
    model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy")
    model.fit(keras.tree.map_structure(tf.constant, x), y.astype("float32"), epochs=8, verbose=0)
    return model


def categories():
    table = pd.read_csv(shared.DATA / "tables" / "german_credit.csv").sample(frac=1, random_state=0)
    y, words = table.pop("default").to_numpy() == 2, list(table.select_dtypes(exclude="number"))
    x = {name: table[[name]].to_numpy(object if name in words else "float32") for name in table}
    train, held_out, unseen = ({name: x[name][rows] for name in x} for rows in np.split(np.arange(1000), (400, 800)))
    space = keras.utils.FeatureSpace({n: "string_categorical" if n in words else "float_normalized" for n in x})
    space.adapt(tf.data.Dataset.from_tensors(train))
    model = trained_on(space.get_inputs(), space.get_encoded_features(), train, y[:400])
    guarded, new = kc.serving.guard(model, train, held_out=held_out), np.full((200, 1), "new", object)
    print(f"German credit: false alarms on 200 unseen rows: {share_rejected(guarded, unseen):.1%}")
    all_new = share_rejected(guarded, unseen | dict.fromkeys(words, new))
    print(f"  rejected, all categories unseen (at least 95%): {all_new:.1%}")
    print(
        f"  rejected, one category unseen: {np.mean([share_rejected(guarded, unseen | {n: new}) for n in words]):.1%}"
    )


def messages(tokens):
    table = pd.read_csv(shared.DATA / "tables" / "sms_spam.csv").sample(frac=1, random_state=0)
    train, held_out, unseen = np.split(table[["text"]].to_numpy(object), (2000, 4000))
    text, vectors = keras.Input((1,), dtype="string"), keras.layers.TextVectorization(tokens, output_mode="multi_hot")
    vectors.adapt(train)
    model = trained_on(text, vectors(text), train, table.type.to_numpy()[:2000] == "spam")
    guarded = kc.serving.guard(model, train, held_out=held_out)
    encoded = np.array([[base64.b64encode(message.encode())] for message in unseen[:, 0]], object)
    print(f"SMS, {tokens:,} words: false alarms on {len(unseen):,} unseen rows: {share_rejected(guarded, unseen):.2%}")
    print(f"  rejected, base64 (at least 95%): {share_rejected(guarded, encoded):.1%}")


def rare_class():
    table = pd.read_csv(shared.DATA / "tables" / "mammography.csv").sample(frac=1, random_state=0).to_numpy("float32")
    (train, held_out, unseen), row = np.split(table[:, :6], (2000, 8000)), keras.Input((6,))
    model = trained_on(row, row, np.tile(train, (4, 1)), np.tile(table[:2000, 6], 4))
    rare = model.predict_on_batch(unseen)[:, 0] > 0.5
    for per_class in (False, True):
        guarded = kc.serving.guard(model, train, held_out=held_out, per_class=per_class)
        shares = [f"{share_rejected(guarded, unseen[rows]):.1%} of {rows.sum():,}" for rows in (~rare, rare)]
        print(f"Mammography, per_class={per_class}: false alarms by predicted class:", *shares, sep="  ")


def tables_and_text():
    keras.utils.set_random_seed(0)
    categories()
    for tokens in (1000, 5000):
        messages(tokens)
    rare_class()


def bench_guard():
    """What a guard rejects, and what it adds to an export's time."""
    tables_and_text()
    order = np.random.default_rng(0).permutation(10_000)  # the halves of MNIST's test set have different writers
    must = {
        "0..255": lambda x: 255 * x,
        "divided by 255 twice": lambda x: x / 255,
        "standardised": lambda x: (x - 0.13) / 0.31,
    }
    others = {"inverted": lambda x: 1 - x, "Fashion-MNIST": lambda x: kc.zoo.fashion_mnist_sample()[1][0]}
    measure(
        "LeNet-5",
        shared.deepxplore_lenet(),
        shared.mnist("train", 10_000)[0],
        shared.mnist()[0][order],
        must,
        others,
        1001,
    )

    space = shared.CIFAR_SPACE
    must = {
        "0..255, not normalised": space.to_pixels,
        "0..1, not normalised": lambda x: space.to_pixels(x) / 255,
        "0..1, then normalised": lambda x: space.from_pixels(space.to_pixels(x) / 255),
        "normalised twice": space.from_pixels,
    }
    others = {
        "BGR": lambda x: space.from_pixels(space.to_pixels(x)[..., ::-1]),
        "inverted": lambda x: space.from_pixels(255 - space.to_pixels(x)),
    }
    measure(
        "ResNet-20", shared.resnet20(), shared.cifar10("train", 4000)[0], shared.cifar10(n=7000)[0], must, others, 41
    )


TRIALS, CLEAN_TRIALS = 20, 100
RNG = np.random.default_rng(0)


def measure_diagnoses(name, train, test, mistakes):
    print(f"{name}: at least 95% for each mistake, and 99% for none")
    for cause, label, spoil in [(None, "clean", lambda x: x), *mistakes]:
        trials = TRIALS if cause else CLEAN_TRIALS
        found = [
            kc.serving.diagnose(RNG.choice(train, 2000, replace=False), spoil(RNG.choice(test, 200, replace=False)))
            for _ in range(trials)
        ]
        causes, effects = Counter(one.cause for one in found), [one.effect for one in found]
        right = causes.pop(cause, 0)
        print(
            f"  {label:<28} {cause!s:<14} {right}/{trials}  effect {min(effects):.2f} to {max(effects):.2f}",
            *causes.items(),
            flush=True,
        )


def bench_diagnose():
    """How often `diagnose` names the right cause from 200 test images, against 2,000 training images."""
    layouts = [
        ("layout", "channels first", lambda x: x.transpose(0, 3, 1, 2)),
        ("layout", "height and width swapped", lambda x: x.transpose(0, 2, 1, 3)),
    ]
    mistakes = [
        ("scale", "0..255", lambda x: 255 * x),
        ("scale", "divided by 255 twice", lambda x: x / 255),
        ("normalisation", "standardised", lambda x: (x - 0.13) / 0.31),
        ("normalisation", "-1..1", lambda x: 2 * x - 1),
        ("inverted", "inverted", lambda x: 1 - x),
    ]
    measure_diagnoses("MNIST", shared.mnist("train")[0], shared.mnist()[0], mistakes + layouts)

    def in_pixels(change):
        return lambda x: space.from_pixels(change(space.to_pixels(x)))

    space = shared.CIFAR_SPACE
    mistakes = [
        ("scale", "0..1, then normalised", in_pixels(lambda p: p / 255)),
        ("channel_order", "BGR before normalising", in_pixels(lambda p: p[..., ::-1])),
        ("channel_order", "BGR after normalising", lambda x: x[..., ::-1]),
        ("normalisation", "not normalised", space.to_pixels),
        ("normalisation", "normalised twice", space.from_pixels),
        ("inverted", "inverted", in_pixels(lambda p: 255 - p)),
        ("layout", "reshaped, not transposed", lambda x: x.transpose(0, 3, 1, 2).reshape(x.shape)),
    ]
    measure_diagnoses("CIFAR-10", shared.cifar10("train")[0], shared.cifar10()[0], mistakes + layouts)
