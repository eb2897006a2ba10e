import keras
import numpy as np
import pytest
from keras import layers

import kerascov as kc
from kerascov.threats import Text

WEIGHTS = {"free": 3, "prize": 2, "win": 1.5, "now": 0.5, "lunch": -2, "mum": -1, "ok": -1, "fee": -2, "gratis": -9}
TEXTS = ["Free prize now", "win a <b>prize</b>", "lunch, mum?", "ok", "free free free prize", "", "café FREE lunch ok"]


@pytest.fixture(scope="module")
def spam():
    words = layers.TextVectorization(vocabulary=list(WEIGHTS), output_mode="count")
    model = keras.Sequential([keras.Input((), dtype="string"), words, layers.Dense(1, "sigmoid")])
    model.layers[-1].set_weights([np.array([0, *WEIGHTS.values()])[:, None], np.array([-1.2])])
    return model, answers(model, TEXTS)


def answers(model, texts):
    return model.predict(keras.ops.convert_to_tensor(list(texts)), batch_size=8192, verbose=0)[:, 0] > 0.5


def every_edit(text, threat, edits):
    """Of words between spaces, which is how this model splits them."""
    if not edits or not text:
        return {text}
    first, space, rest = text.partition(" ")
    core = first.strip(",?").removeprefix("<b>").removesuffix("</b>")
    changed = [first.replace(core, new) for new in threat.replacements(core)] if len(core) > 2 else []
    kept = {first + space + tail for tail in every_edit(rest, threat, edits)}
    return kept | {one + space + tail for one in changed for tail in every_edit(rest, threat, edits - 1)}


def test_the_typos_are_those_of_the_papers():
    assert set(Text(synonyms={"cat": "kitten"}).replacements("Cat")) == {
        *("aCt", "Cta", "at", "Ct", "Ca", "CCat", "Caat", "Catt", "C at", "Ca t", "Kitten"),
        *(f"{key}at" for key in "XVDF"),
        *(f"C{key}t" for key in "qwsz"),
        *(f"Ca{key}" for key in "ryfg"),
    }
    drawn = Text(2).sample(["I am so glad to see you"] * 50)
    assert len(set(drawn)) > 40 and all(one.startswith("I am so ") and " to " in one for one in drawn)


@pytest.mark.parametrize("threat", [Text(1), Text(2), Text(1, {"prize": ["gratis"]})], ids=repr)
def test_it_breaks_what_brute_force_does(spam, threat):
    model, y = spam
    allowed = [every_edit(text, threat, threat.edits) for text in TEXTS]
    result = kc.evaluate(model, TEXTS, y, threat)
    unbroken = [(answers(model, some) == one).all() for some, one in zip(allowed, y, strict=True)]
    assert (result.robust | [len(some) == 1 for some in allowed]).tolist() == unbroken and result.undecided == 2
    assert all(found in some for found, some in zip(result.x, allowed, strict=True)) and not result.robust.all()
    assert (answers(model, result.x) == y).tolist() == unbroken and list(result.x0) == TEXTS


@pytest.mark.parametrize(
    ("word", "typos"),
    [
        ("बुरी", {"री", "बु", "बुबुरी", "बुरीरी", "रीबु", "बु री"}),
        ("좋다", {"다", "좋", "좋좋다", "좋다다", "다좋", "좋 다"}),
        ("很好", {"好", "很", "很很好", "很好好", "好很", "很 好"}),
        ("ดี", {"", "ดีดี"}),
    ],
)
def test_a_typo_moves_whole_letters_in_any_script_and_leaves_markers(word, typos):
    drawn = Text(1).sample([f"[CLS] {word} [SEP] <pad>"] * 300)
    assert set(drawn) == {f"[CLS] {typo} [SEP] <pad>" for typo in typos}


def holding(*parts):
    """A black box whose class 1 holds more than half of these, which it reads without regard to spaces."""
    share = lambda text: np.mean([part in text.replace(" ", "") for part in parts])  # noqa: E731
    return kc.Classifier(kc.BlackBox(lambda texts: np.array([[0.51, share(one)] for one in texts])), from_logits=True)


def test_a_sentence_without_spaces_takes_several_edits_and_synonyms():
    box, texts = holding("电影", "很好", "推荐", "真棒"), np.array(["这部电影也很好我推荐它真棒"], object)
    assert [kc.evaluate(box, texts, [1], Text(edits)).robust[0] for edits in (1, 2)] == [True, False]
    assert "这部影片很好" in Text(1, {"电影": "影片"}).sample(["这部电影很好"] * 500)


def test_recurring_words_do_not_hide_the_one_that_decides_a_long_text():
    rng = np.random.default_rng(0)
    words = ["".join(letters) for letters in rng.choice(list("abcdefghijklmnopqrstuvwxyz"), (440, 7))]
    counts = keras.layers.TextVectorization(output_mode="count", vocabulary=["jackpot", *words])
    saturated = keras.layers.Lambda(lambda x: keras.ops.tanh(keras.ops.cast(x, "float32")), output_shape=(442,))
    model = keras.Sequential([keras.Input((), dtype="string"), counts, saturated, keras.layers.Dense(1, "sigmoid")])
    model.layers[-1].set_weights([np.r_[0, 0.9, [1] * 40, rng.normal(0, 0.003, 400)][:, None], np.array([-40.3])])
    texts = [" ".join(rng.permutation(["jackpot", *5 * words[:40], *words[40:]])) for _ in range(3)]
    found = kc.evaluate(model, np.array(texts), np.ones(3, int), kc.threats.Text(edits=1), "quick")
    assert (found.clean_accuracy, found.robust_accuracy, found.undecided) == (1, 0, 0)


@pytest.mark.parametrize("taken", [None, 300])
def test_a_long_text_costs_in_proportion_and_its_one_weak_word_is_found(taken):
    """Where the model reads only the first words, later ones look far more telling when they stand alone."""
    read = []

    def logits(texts):
        read.append(sum(map(len, texts)))
        words = [text.split()[:taken] for text in texts]
        return np.array([[0.5, some.count("prize") + 9 * some.count("decoy")] for some in words])

    def characters(length):
        text = " ".join(
            ["lunch"] * 250 + ["prize"] + ["lunch"] * 149 + ["decoy" if taken else "lunch"] * (length - 400)
        )
        read.clear()
        found = kc.attacks.TextSearch(Text(1), 400)(kc.Classifier(kc.BlackBox(logits), from_logits=True), [text], [1])
        assert found.flipped.all()
        return sum(read)

    assert characters(2000) < 5 * characters(400)


def test_lookalikes_and_sentences_are_edits(spam):
    assert {"c\u0430t", "\u0441at"} == set(Text(lookalikes=True).replacements("cat")) - set(Text().replacements("cat"))
    texts, sentences = ["free free free prize"], ["See you at lunch, mum, gratis.", "Hello."]
    plain, added = (kc.evaluate(spam[0], texts, [1], one) for one in (Text(1), Text(1, sentences=sentences)))
    assert plain.robust[0] and added.x[0] in (f"{sentences[0]} {texts[0]}", f"{texts[0]} {sentences[0]}")
    assert not added.robust[0] and not answers(spam[0], added.x)[0]


def test_the_report_shows_each_text_before_and_after(spam):
    page = kc.audit(spam[0], np.array(TEXTS), spam[1], Text(1), plan={"effort": 0}).to_html()
    assert "<p>win a <del>&lt;b&gt;prize&lt;/b&gt;</del></p>" in page or "<del>win</del> a &lt;b&gt;prize" in page


def test_fuzzers_take_strings(spam, tmp_path):
    def shout(texts, rng):
        return [f"{text} {rng.choice(['prize', 'gratis', 'é'])}" for text in texts]

    model, y = spam
    for fuzzer in (kc.fuzzing.RandomNoise(Text(2)), kc.fuzzing.MutationFuzzer(shout)):
        cases = fuzzer(model, TEXTS, y, budget=300, verbose=False)
        assert len(set(cases.x)) == len(cases) > 3 and (answers(model, cases.x) != y[cases.seed_index]).all()
        assert list(cases.x0) == [TEXTS[i] for i in cases.seed_index]
    cases.save(tmp_path / "cases.npz")
    assert list(kc.fuzzing.Findings.load(tmp_path / "cases.npz").x) == list(cases.x)


@pytest.mark.parametrize("kind", ["int64", "float32"])
def test_a_mutator_takes_ids(kind):
    stack = layers.Embedding(20, 4), layers.Flatten(), layers.Dense(2, "softmax")
    model, x = (
        keras.Sequential([keras.Input((5,), dtype=kind), *stack]),
        np.random.default_rng(0).integers(0, 20, (9, 5)),
    )
    fuzzer = kc.fuzzing.MutationFuzzer(lambda x, rng: rng.permuted(x, axis=1), space=kc.InputSpace((0, 19)))
    cases = fuzzer(model, x, budget=200, verbose=False)
    assert len(cases) and (np.sort(cases.x) == np.sort(x[cases.seed_index])).all()
    assert (model.predict(cases.x, verbose=0).argmax(axis=1) != cases.y).all()
    with pytest.raises(kc.InputError, match="holds ids"):
        kc.attacks.PGD(kc.Threat(1, bounds=(0, 19)))(model, x)


def test_training_spreads_the_weight_over_more_words():
    """Each spam message has three signs, and the given model leans on one."""
    texts, y = np.array(["free prize win", "lunch mum today"] * 20), np.array([1, 0] * 20)
    words = layers.TextVectorization(vocabulary=["free", "prize", "win"], output_mode="count")
    model = keras.Sequential([keras.Input((), dtype="string"), words, layers.Dense(1, "sigmoid")])
    model.layers[-1].set_weights([np.array([[0], [4], [0], [0.0]]), np.array([-2.0])])
    trainer = kc.AdversarialTraining(model, Text(1))
    trainer.compile(keras.optimizers.Adam(0.1))
    watch = kc.callbacks.Robustness((texts[:2], y[:2]), Text(1))
    logs = trainer.fit(texts, y, epochs=4, batch_size=4, validation_data=(texts, y), callbacks=[watch], verbose=0)
    assert answers(model, every_edit(texts[0], Text(), 1)).all() and logs.history["robust_accuracy"][-1] == 1


def test_what_is_no_text_is_named(spam):
    with pytest.raises(kc.InputError, match="one raw string for each input"):
        kc.evaluate(keras.Sequential([keras.Input((2,)), layers.Dense(2)]), np.zeros((3, 2)), None, Text())
    with pytest.raises(kc.InputError, match="kc.threats.Text"):
        kc.evaluate(spam[0], TEXTS, spam[1], kc.Threat(0.1))
    with pytest.raises(kc.InputError, match="'to' in synonyms"):
        Text(synonyms={"to": ["2"]})
