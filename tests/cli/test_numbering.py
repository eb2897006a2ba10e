import re

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

import kerascov as kc
from tests import gallery
from tests.cli.opening import opened

pytestmark = pytest.mark.long


@pytest.fixture
def read(tmp_path):
    """Gives (labels, the classes of a model that answers with the position of an image's white pixel)."""

    def read(units, name="images", **options):
        model = gallery.sequential((4, 4, 1), layers.Flatten(), layers.Dense(units, "softmax"))
        model.set_weights([np.eye(16, units), np.zeros(units)])
        model.save(tmp_path / "model.keras")
        found = opened(tmp_path / "model.keras", tmp_path / name, scale="1/255", **options).data
        return found.y.tolist(), found.x.reshape(-1, 16).argmax(axis=1).tolist()

    return read


def picture(position):
    return (255 * np.eye(16, dtype="uint8")[position]).reshape(4, 4)


def write(root, positions, each=1):
    for name, position in positions.items():
        (root / str(name)).mkdir(parents=True)
        for number in range(each):
            Image.fromarray(picture(position)).save(root / f"{name}/{number}.png")


@pytest.mark.parametrize("names", [(1, 2, 3), range(11), range(1, 13), ("007", "10", "9"), (3, 5), ("B", "a", "10")])
def test_folders_are_numbered_as_by_the_keras_loader(names, read, tmp_path):
    write(tmp_path / "images", dict.fromkeys(names, 0))
    ((_, y),) = keras.utils.image_dataset_from_directory(tmp_path / "images", shuffle=False, verbose=False)
    assert read(len(names))[0] == y.numpy().tolist()


@pytest.mark.parametrize(
    ("classes", "positions"),
    [
        (12, {name: name for name in range(12)}),  # trained on arrays
        (12, {2: 2, 11: 11}),
        (12, {2: 4, 11: 3}),  # some of the folders that Keras's loader numbered
        (4, {1: 0, 2: 1}),
    ],
)
def test_another_order_is_taken_if_the_model_clearly_has_it(classes, positions, read, tmp_path):
    write(tmp_path / "images", positions, each=5)
    labels, predicted = read(classes)
    assert labels == predicted


def test_two_rare_classes_in_swapped_order_are_a_question(read, tmp_path):
    positions = np.repeat(range(6), [700, 700, 700, 700, 12, 12])
    seen = np.where((np.arange(len(positions)) % 4 == 0) & (positions < 4), (positions + 1) % 4, positions)
    x, names = np.array([picture(position) for position in seen]), np.array(list("abcdfe"))
    np.savez(tmp_path / "data.npz", x=x, y=names[positions])
    with pytest.raises(kc.InputError, match="--classes=a,b,c,d,f,e  # as its answers"):
        read(6, "data.npz")
    answers = kc.load_model(tmp_path / "model.keras").predict(x[..., None] / 255, 1000, verbose=0).argmax(axis=1)
    assert np.mean(np.equal(*read(6, "data.npz", classes="a,b,c,d,f,e"))) == np.mean(answers == positions)
    np.savez(tmp_path / "data.npz", x=x, y=np.sort(names)[positions])
    assert read(6, "data.npz")[0] == positions.tolist()


def test_a_test_part_has_the_numbers_of_the_training_part(read, tmp_path):
    write(tmp_path / "images/train", {1: 0, 2: 1, 3: 2})
    write(tmp_path / "images/test", {2: 1})
    assert read(3)[0] == [1]


@pytest.mark.parametrize("form", ["images", "data.npz", "signs.npz", "listed"])
def test_the_advice_on_labels_out_of_range_works(form, read, tmp_path):
    write(tmp_path / "images", {2: 1, 3: 2})
    x = np.array([picture(position) for position in range(3)])
    np.savez(tmp_path / "data.npz", x=x, y=[1, 2, 3])
    np.savez(tmp_path / "signs.npz", x=x, y=[-1.0, 0, 1])
    write(tmp_path / "listed", {"all": 2})
    (tmp_path / "listed/labels.csv").write_text("file,label\n0.png,3.0\n")
    with pytest.raises(kc.InputError, match="out of range") as refusal:
        read(3, form)
    labels, predicted = read(3, form, classes=re.search(r"--classes=(\S+)\.", str(refusal.value))[1])
    assert labels == predicted
