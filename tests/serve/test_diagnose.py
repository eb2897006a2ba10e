import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kerascov as kc

RNG = np.random.default_rng(0)


def resized(method, size=28):
    def resize(image):
        large = Image.fromarray(image[..., 0]).resize((75, 75), Image.BICUBIC)
        return np.asarray(large.resize((size, size), method))[..., None].clip(0, 1)

    return resize


def through(function, x):
    return np.stack([function(image) for image in x])


MISTAKES = [
    (None, lambda x: x + RNG.normal(0, 1e-6, x.shape)),
    ("scale", lambda x: x * 255),
    ("scale", lambda x: x / 255),
    ("normalisation", lambda x: 2 * x - 1),
    ("normalisation", lambda x: (x - 0.29) / 0.35),
    ("inverted", lambda x: 1 - x),
    ("layout", lambda x: x.transpose(0, 3, 1, 2)),
    ("layout", lambda x: x.transpose(0, 2, 1, 3)),
    ("layout", lambda x: x.reshape(len(x), -1)),
    ("resize", lambda x: through(resized(Image.BILINEAR, 32), x)),
    ("resize", lambda x: through(resized(Image.BILINEAR), x)),
    ("drift", lambda x: np.roll(x, 9, axis=2)),
]


@pytest.mark.parametrize(("cause", "mistake"), MISTAKES)
def test_the_cause_is_named_from_samples_and_from_two_functions(cause, mistake, fashion):
    (x, _), (x_test, _) = fashion
    found = kc.serving.diagnose(x[:2000], mistake(x_test[:200]))
    assert found.cause == cause, found
    assert (found.remaining < found.effect) == (cause not in (None, "drift"))
    paired = kc.serving.diagnose(lambda image: image, lambda image: mistake(image[None])[0], files=x_test[:20])
    assert paired.cause == cause, paired


def test_the_fix_is_stated_and_its_changed_predictions_are_counted(trained, fashion):
    (x, _), (x_test, _) = fashion
    found = kc.serving.diagnose(x[:2000], x_test[:200] / 255, trained)
    assert found.fix == "Multiply the requests by 255."
    assert found.changed == np.mean(np.argmax(trained(x_test[:200]), 1) != np.argmax(trained(x_test[:200] / 255), 1))
    assert kc.serving.diagnose(x[:2000], x_test[:200], trained).changed == 0


def test_colour_mistakes_on_cifar(shared):
    space, x, sent = shared.CIFAR_SPACE, shared.cifar10("train", 3000)[0], shared.cifar10(n=200)[0]
    pixels = space.to_pixels(sent)
    causes = [
        kc.serving.diagnose(x, requests).cause
        for requests in (sent, sent[..., ::-1], space.from_pixels(pixels[..., ::-1]), pixels, space.from_pixels(sent))
    ]
    assert causes == [None, "channel_order", "channel_order", "normalisation", "normalisation"]


def test_many_rows_do_not_make_a_small_shift_an_alarm_and_few_rows_say_so():
    x = RNG.normal(size=(5000, 6))
    many = kc.serving.diagnose(x, RNG.normal(0, 1, (5000, 6)) + np.eye(6)[0] * 0.3)
    assert (many.cause, many.notes) == (None, [])
    assert many.p_value < 0.001
    assert many.effect == pytest.approx(0.3, abs=0.06)
    few = [kc.serving.diagnose(x[:1000], RNG.normal(size=(4, 6))) for _ in range(30)]
    assert all(found.cause is None and "too few" in found.notes[0] for found in few)


def test_tables():
    def draw(rows):
        return pd.DataFrame(RNG.normal((40, 170, 70, 0.5), (12, 9, 15, 0.1), (rows, 4)), columns=list("ahwr"))

    x, sent = draw(2000), draw(200)
    metres = kc.serving.diagnose(x, sent.assign(h=sent.h / 100))
    assert (metres.cause, "columns ['h']" in metres.fix) == ("scale", True)
    assert kc.serving.diagnose((x - x.mean()) / x.std(), sent).cause == "normalisation"
    reordered = kc.serving.diagnose(x, sent[list("whar")])
    assert (reordered.cause, reordered.effect) == (None, kc.serving.diagnose(x, sent).effect)
    assert "matched by name" in reordered.notes[0]
    guarded = kc.serving.guard(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2)]), x)
    assert "matched by name" in kc.serving.diagnose(x, sent[list("whar")], guarded).notes[0]
    with pytest.raises(kc.InputError, match="output='prediction'"):
        kc.evaluate(guarded, x, None, kc.threats.Table(x, 0.1))
    assert "matched by name" in kc.serving.diagnose(x.to_numpy(), sent[list("whar")], guarded).notes[0]
    assert "column 2 holds the values of 0" in kc.serving.diagnose(x.to_numpy(), sent[list("whar")]).fix
    swapped = kc.serving.diagnose(x, sent.assign(a=sent.w, w=sent.a))
    assert swapped.cause == "layout" and "column 'w' holds the values of 'a'" in swapped.fix
    assert kc.serving.diagnose(x.to_numpy(), sent.to_numpy()[:, [1, 2, 3, 0]]).cause == "layout"
    assert kc.serving.diagnose(x, sent.assign(a=sent.a + 25)).cause == "drift"
    sent.iloc[3, 0] = np.nan
    assert kc.serving.diagnose(x, sent).notes == ["1 of 200 requests hold NaN or infinity, and were left out."]


@pytest.mark.parametrize("places", [1, 2, 5, -1])
def test_columns_that_all_moved_along_among_dummies(places):
    rng = np.random.default_rng(0)
    dummies = np.eye(8)[rng.choice(8, 1200, p=[0.1, 0.16, 0.22, 0.1, 0.16, 0.1, 0.06, 0.1])]
    x = np.column_stack([rng.normal((40, 3000), (12, 900), (1200, 2)), dummies, rng.random((1200, 2)) < (0.4, 0.6)])
    found = kc.serving.diagnose(x[:1000], np.roll(x[1000:], places, axis=1))
    assert found.cause == "layout" and "cannot be told apart" in found.fix
    assert all(f"column {(at + places) % 12} holds the values of {at}" in found.fix for at in range(12))


@pytest.mark.parametrize(
    ("requests", "message"),
    [(np.zeros((0, 3)), "empty"), (np.full((5, 3), np.nan), "Every request"), ([b"a"], "Decode"), (abs, "files=")],
)
def test_refusals(requests, message):
    with pytest.raises(kc.InputError, match=message):
        kc.serving.diagnose(RNG.random((50, 3)), requests)


@pytest.mark.parametrize("with_model", [False, True, "nested"])
def test_ids_of_another_vocabulary_are_no_scale(with_model):
    rng = np.random.default_rng(0)
    ids = np.minimum(rng.zipf(1.3, (2200, 20)), 1999) * (np.arange(20) < rng.integers(5, 21, (2200, 1)))
    given, embedding = keras.Input((20,), dtype="int32"), keras.layers.Embedding(2000, 2)
    embedded = (keras.Sequential([embedding]) if with_model == "nested" else embedding)(given)
    model = keras.Model(given, keras.layers.Dense(2)(keras.layers.Flatten()(embedded))) if with_model else None
    renumbered = np.append(0, 1 + rng.permutation(1999))[ids[2000:]]
    assert kc.serving.diagnose(ids[:2000], renumbered, model).cause == "vocabulary"
    assert kc.serving.diagnose(ids[:2000], ids[2000:], model).cause is None
