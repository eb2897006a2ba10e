"""Each private name of Keras that kerascov uses, so that an upgrade which moves one says what broke."""

import threading
import types

import keras
import numpy as np
import pytest
from keras import layers, ops

from kerascov._src import backend
from kerascov._src.backend import layers as internals
from kerascov._src.backend.calling import recording
from kerascov._src.backend.patching import own_attributes, shadowed, wrapped

pytestmark = pytest.mark.numerical
X = np.ones((2, 3), "float32")


@pytest.fixture
def model():
    inner = keras.Sequential([layers.Dense(4, name="dense"), layers.Dropout(0.5, name="dropout")], name="inner")
    x = keras.Input((3,), name="x")
    return keras.Model({"x": x}, layers.Dense(2, "softmax", name="head")(inner(x)), name="outer")


def test_layers_graphs_and_seeds_are_found(model):
    assert {"outer", "inner", "dense", "dropout", "head"} <= {layer.name for layer in internals.layers_of(model)}
    assert list(internals.input_structure(model)) == ["x"]
    assert [node.operation.name for node in internals.nodes_of(internals.graph_of(model))] == ["x", "inner", "head"]
    assert internals.graph_of(model.get_layer("inner")) is not None
    assert [layer.name for layer in internals.readers_of(model.inputs[0])] == ["inner"]
    assert internals.seed_generators(model) == [model.get_layer("inner").layers[1].seed_generator]
    assert internals.is_stock(model.layers[-1]) and not internals.is_stock(type("Own", (layers.Dense,), {})(1))
    assert internals.compute_output_spec(model, {"x": keras.KerasTensor((5, 3))}).shape == (5, 2)


def test_a_pass_shows_its_layers_and_its_softmax(model):
    with recording(model) as calls, backend.output_activations_recorded() as applied:
        backend.call(model, {"x": ops.convert_to_tensor(X)})
    assert [call.path for call in calls[0].walk()] == ["inner/dense", "inner/dropout", "inner", "head", ""]
    assert [(one.function, one.layer) for one in applied] == [("softmax", "head")]
    if backend.NAME == "tensorflow":
        np.testing.assert_array_equal(internals.attached_logits(applied[0].output), applied[0].input)


def test_a_layer_can_take_its_inputs_unconverted():
    layer = type("Own", (keras.Layer,), {"call": lambda self, x: seen.append(type(x))})()
    seen, layer.built = [], True
    internals.take_inputs_unconverted(layer)
    layer(["a"])
    layer(np.ones(1, "int32"))
    assert seen == [list, np.ndarray]


def test_fit_shows_a_callback_its_neighbours_and_marks_its_validation():
    class Own(keras.Sequential):
        def evaluate(self, *args, **kwargs):
            seen.append(internals.is_validating(kwargs))
            return super().evaluate(*args, **kwargs)

    seen, first, last, model = [], keras.callbacks.Callback(), keras.callbacks.Callback(), Own([layers.Dense(3)])
    middle = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: seen.append(internals.neighbours(middle)))
    model.compile("sgd", "mse")
    model.fit(X, X, validation_data=(X, X), callbacks=[first, middle, last], verbose=0)
    model.evaluate(X, X, verbose=0)
    assert (seen[0][0], seen[0][1][0], seen[1:]) == ([first], last, [True, False])
    assert hasattr(model, "jax_state_sync") == (backend.NAME == "jax")


def test_a_name_that_has_moved_fails_only_when_it_is_used():
    gone = internals.internal("backend.nowhere", "function", "Some feature")
    with pytest.raises(RuntimeError, match="Some feature needs keras.src.backend.nowhere.function"):
        gone()


def test_wraps_nest_act_in_one_thread_and_leave_nothing_behind():
    owner, elsewhere = types.SimpleNamespace(f=(original := lambda: "f")), []
    with pytest.raises(ZeroDivisionError), wrapped(owner, "f", lambda f: lambda: f"a({f()})"):
        with wrapped(owner, "f", lambda f: lambda: f"b({f()})"):
            thread = threading.Thread(target=lambda: elsewhere.append(owner.f()))
            thread.start()
            thread.join()
            assert (owner.f(), elsewhere, own_attributes(owner)) == ("b(a(f))", ["f"], {"f": original})
        assert owner.f() == "a(f)"
        raise ZeroDivisionError
    assert vars(owner) == {"f": original}


def test_a_method_of_the_class_and_shadowed_attributes_are_put_back():
    owner = type("Own", (), {"f": lambda self: 1})()
    owner.kept = "before"
    with wrapped(owner, "f", lambda f: lambda: f() + 1), shadowed(owner, kept="during", new=1):
        assert (owner.f(), owner.kept, owner.new) == (2, "during", 1)
    assert vars(owner) == {"kept": "before"}


@pytest.mark.parametrize("ending", [(0, 1), (1, 0)])
def test_overlapping_shadows_leave_the_owner_as_it_was(ending):
    owner = types.SimpleNamespace(kept="own")
    uses = [shadowed(owner, kept=number, new=number) for number in range(2)]
    for use in uses:
        use.__enter__()
    uses[ending[0]].__exit__(None, None, None)
    assert vars(owner) == {"kept": ending[1], "new": ending[1]}
    uses[ending[1]].__exit__(None, None, None)
    assert vars(owner) == {"kept": "own"}
