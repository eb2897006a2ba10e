"""CAGFuzz's adversarial example generator: a CycleGAN whose reconstruction error is the mutation.

Its networks take images in [-1, 1]. A conditioned one also takes a class's code.
"""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops, tree

from kerascov._src.backend import Tensor
from kerascov._src.core import storage
from kerascov._src.core.errors import InputError, one_of, whole_number
from kerascov._src.problem.threats.space import InputSpace, array_bounds, check_bounds, space_config

_LEVELS = 4
_FREQUENCIES = np.sqrt(np.arange(32, dtype="float32") + 0.5) * 7
#: The share of images that are trained without their class, so that the generator also works without labels.
_UNLABELLED = 0.125
# First-layer filters of the generators and of the discriminators, and Adam's rate.
_SIZES = {"small": (16, 16, 1e-3), "paper": (32, 64, 2e-4)}
_CYCLE_WEIGHT, _IDENTITY_WEIGHT = 10.0, 1.0
_AUTHORS_SIDE = 128
_FORMAT = 2


class _Design(NamedTuple):
    """What both kinds of network are built from. `groups` is that of `GroupNormalization`."""

    shape: tuple[int, ...]
    groups: int
    conditioned: bool


def _class_code(labels: Tensor) -> Tensor:
    """A fixed vector for each class, so that no weight depends on how many there are. -1, unknown, gives zeros."""
    return ops.sin(ops.reshape(ops.cast(labels, "float32") + 1, (-1, 1)) * _FREQUENCIES) / 4


class _Builder:
    def __init__(self, design: _Design, seed: int) -> None:
        self.image, self._design, self._seeds = keras.Input(design.shape), design, itertools.count(seed)
        self._code = keras.Input(_FREQUENCIES.shape) if design.conditioned else None

    def model(self, output: Any, name: str) -> keras.Model:
        return keras.Model(self.image if self._code is None else [self.image, self._code], output, name=name)

    def convolved(
        self, x: Any, filters: int, strides: int = 1, activation: Any = None, kind: Any = layers.Conv2D
    ) -> Any:
        settings = {"strides": strides, "padding": "same", "data_format": "channels_last"}
        start = keras.initializers.GlorotUniform(next(self._seeds))
        return kind(filters, 4, activation=activation, kernel_initializer=start, **settings)(x)

    def halved(self, x: Any, filters: int) -> Any:
        return layers.LeakyReLU(0.2)(self.told_class(self.convolved(x, filters, 2)))

    def told_class(self, x: Any) -> Any:
        if self._code is None:
            return x
        bias = layers.Dense(x.shape[-1], use_bias=False, kernel_initializer="zeros")(self._code)
        return layers.Add()([x, layers.Reshape((1, 1, -1))(bias)])

    def normalized(self, x: Any) -> Any:
        return layers.GroupNormalization(self._design.groups)(x)

    def padded(self) -> tuple[Any, keras.Layer]:
        """The image on a multiple of 16, so that any size works, and the layer that crops it back."""
        extra = [max(32, -(-side // 16) * 16) - side for side in self._design.shape[:2]]
        margin = tuple((n // 2, n - n // 2) for n in extra)
        x = layers.ZeroPadding2D(margin, data_format="channels_last")(layers.Rescaling(1, 1)(self.image))
        # The two shifts make the padding black, not grey.
        return layers.Rescaling(1, -1)(x), layers.Cropping2D(margin, data_format="channels_last")


def _authors_generator(design: _Design, filters: int, seed: int, name: str) -> keras.Model:
    """CAGFuzz's U-Net. Every path through it is normalised, so it has to learn to guess an image's exposure."""
    build, skips = _Builder(design, seed), []
    x, crop = build.padded()
    for level in range(_LEVELS):
        x = build.normalized(build.halved(x, filters << level))
        skips.append(x)
    for level in reversed(range(_LEVELS - 1)):
        x = build.told_class(build.convolved(_doubled(x), filters << level, activation="relu"))
        x = layers.Concatenate()([build.normalized(x), skips[level]])
    return build.model(crop(build.convolved(_doubled(x), design.shape[2], activation="tanh")), name)


def _light_generator(design: _Design, filters: int, seed: int, name: str) -> keras.Model:
    """A U-Net with a third of the arithmetic, whose outermost skip is wide and not normalised, and so loses nothing."""
    build = _Builder(design, seed)
    x, crop = build.padded()
    skips = [build.halved(x, 2 * filters)]
    for level in range(1, _LEVELS):
        skips.append(build.normalized(build.halved(skips[-1], filters << min(level, 2))))
    x = skips.pop()
    for level in reversed(range(_LEVELS - 1)):
        x = layers.ReLU()(build.told_class(build.convolved(x, filters << level, 2, kind=layers.Conv2DTranspose)))
        x = layers.Concatenate()([build.normalized(x), skips[level]])
    return build.model(crop(build.convolved(x, design.shape[2], 2, "tanh", layers.Conv2DTranspose)), name)


def _discriminator(design: _Design, filters: int, seed: int, name: str) -> keras.Model:
    """Scores each 16 × 16 patch: 1 for real, 0 for generated."""
    build = _Builder(design, seed)
    x = build.halved(build.image, filters)
    for level in range(1, _LEVELS):
        x = build.normalized(build.halved(x, filters << level))
    return build.model(build.convolved(x, 1), name)


def _restyled(generator: keras.Model, inputs: Any, style: Tensor) -> Tensor:
    """The generator's output with a gain and a bias on each normalised channel. A style of zeros changes nothing.

    A change at the bottleneck alone would do little, since the skips go round it.
    """
    values, used = dict(zip(map(id, generator.inputs), tree.flatten(inputs), strict=True)), 0
    for layer in generator.layers:
        if isinstance(layer, layers.InputLayer):
            continue
        x = layer(tree.map_structure(lambda source: values[id(source)], layer.input))
        if isinstance(layer, layers.GroupNormalization):
            gain, bias = ops.split(ops.cast(style[:, None, None, used : used + 2 * x.shape[-1]], x.dtype), 2, axis=-1)
            x, used = x * (1 + gain) + bias, used + 2 * x.shape[-1]
        values[id(layer.output)] = x
    return values[id(generator.outputs[0])]


def _doubled(x: keras.KerasTensor) -> keras.KerasTensor:
    return layers.UpSampling2D(data_format="channels_last")(x)


def classes_of(labels: Any, count: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape[:1] != (count,):
        raise InputError(f"There are {count} images but the labels have shape {labels.shape}.")
    labels = labels.reshape(count, -1)
    return labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]


def halves(x: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two random halves, with the same share of each class."""
    order = rng.permutation(len(x))
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
    pairs = rng.permutation(order[: len(x) // 2 * 2].reshape(-1, 2))
    return x[pairs[:, 0]], x[rng.permutation(pairs[:, 1])]


def class_pairs(x: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each image, a random one of its class's partner, and its class. Some stand as class -1, beside any image."""
    if classes.dtype.kind not in "biuf" or (classes < 0).any() or (classes % 1).any():
        raise InputError("domains='class_pairs' needs the model's class numbers as labels, from 0, or one-hot rows.")
    other = np.zeros(len(x), int)
    for own, partner in partners(x, classes).items():
        mine = np.flatnonzero(classes == own)
        other[mine] = np.resize(rng.permutation(np.flatnonzero(classes == partner)), len(mine))
    unlabelled = rng.random(len(x)) < _UNLABELLED
    other[unlabelled] = rng.permutation(np.flatnonzero(unlabelled))
    return x, x[other], np.where(unlabelled, -1, classes).astype("int32")


def partners(x: np.ndarray, classes: np.ndarray) -> dict[int, int]:
    """For each class, the one whose mean image is nearest. The authors chose such pairs by eye, as car and truck."""
    present = np.unique(classes)
    if len(present) < 2:
        raise InputError("domains='class_pairs' needs images of at least two classes. For one, use domains='halves'.")
    means = np.array([x[classes == one].mean(axis=0).ravel() for one in present], "float64")
    products = means @ means.T
    distances = np.diag(products) - 2 * products + np.diag(np.full(len(present), np.inf))
    return dict(zip(present.astype(int).tolist(), present[distances.argmin(axis=1)].astype(int).tolist(), strict=True))


@keras.saving.register_keras_serializable(package="kerascov")
class AEG(keras.Model):
    """CAGFuzz's adversarial example generator: a CycleGAN between two sets of the training images, X and Y.

    Its generator P translates X to Y, and Q translates back. Calling it gives Q(P(x)), a slightly changed image.

    Args:
        input_shape: (height, width, channels), or (height, width) for grey images without a channel axis.
        size: "small" trains on a CPU in minutes. "paper" has the networks that CAGFuzz published, and like its authors
            enlarges images to 128 × 128 × 3 inside and flips them at random in training.
        domains: "halves" translates between two random halves of the images. "class_pairs" is the authors' set-up: it
            translates each class to a similar one, so `fit` needs labels. One pair of generators serves all classes.
        normalization: "layer" normalises each image over all its values, as CAGFuzz's code does; "instance" normalises
            each channel apart, as CycleGAN does.
        seed: Fixes the initial weights and the split into domains.

    Attributes:
        p: The generator from X to Y, for images in [-1, 1] of the size that is used inside.
        q: The generator from Y to X.
        d_x: The discriminator of X.
        d_y: The discriminator of Y.

    Example:
        ```python
        aeg = kc.generative.AEG((8, 8, 1))
        aeg.compile()
        aeg.fit(x_train, y_train, epochs=20)
        mutants = aeg.predict(x)
        ```
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        size: str = "small",
        *,
        domains: str = "halves",
        space: InputSpace | None = None,
        normalization: str = "layer",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        stored_format = kwargs.pop("_format", _FORMAT)
        super().__init__(**kwargs)
        self._format = stored_format
        if not isinstance(input_shape, tuple | list) or len(input_shape) not in (2, 3):
            raise InputError(f"AEG makes images, so input_shape is (height, width, channels); got {input_shape!r}.")
        self.image_shape = tuple(whole_number("Each side of input_shape", side) for side in input_shape)
        shape = (*self.image_shape, 1)[:3]
        if shape[2] > 4:
            raise InputError(
                f"input_shape {self.image_shape} has {shape[2]} channels. AEG takes channels-last images "
                "and no batch axis; transpose channels-first data."
            )
        self.size = one_of("size", size, _SIZES)
        self.domains = one_of("domains", domains, ("halves", "class_pairs"))
        self.normalization = one_of("normalization", normalization, ("layer", "instance"))
        self.seed = whole_number("seed", seed, 0)
        self.space = InputSpace() if space is None else space
        if not isinstance(self.space, InputSpace):
            raise InputError(f"space must be a kerascov.InputSpace; got {space!r}.")
        self._low, self._high = np.array(array_bounds(self.space, self.image_shape), "float32")
        if not np.isfinite([self._low, self._high]).all() or (self._low >= self._high).any():
            raise InputError("AEG needs finite bounds with low < high, to scale images to [-1, 1].")

        # Format 1 had the authors' kind of generator at both sizes, on images as they are.
        enlarged, light = (self._format > 1 and size == one for one in ("paper", "small"))
        if enlarged:
            shape = (max(shape[0], _AUTHORS_SIDE), max(shape[1], _AUTHORS_SIDE), 3 if shape[2] == 1 else shape[2])
        self._flip = layers.RandomFlip("horizontal", seed, "channels_last") if enlarged else None
        design = _Design(shape, 1 if normalization == "layer" else -1, domains == "class_pairs")
        generator = _light_generator if light else _authors_generator
        (wide, judge, _), first, self._inner_shape = _SIZES[size], 100 * self.seed, shape
        self.p = generator(design, wide, first, "p")
        self.q = generator(design, wide, first + 20, "q")
        self.d_x = _discriminator(design, judge, first + 40, "d_x")
        self.d_y = _discriminator(design, judge, first + 60, "d_y")
        self._means = {
            name: keras.metrics.Mean(name=name) for name in ("adversarial", "cycle", "identity", "discriminator")
        }
        self.built = True

    def call(self, x: Any, labels: Any = None) -> Any:
        if isinstance(x, tuple | list):  # the two domains, from fit; compute_loss runs the networks on them
            return x[0]
        return self._from_unit(self.q(self._inputs(self.p(self._inputs(self._to_unit(x), labels)), labels)))

    def translate(self, x: Any, labels: Any = None) -> Any:
        """P(x), in the units of x. With class pairs, `labels` are the class numbers of x, to be left for a partner."""
        return self._from_unit(self.p(self._inputs(self._to_unit(x), labels)))

    def translate_back(self, x: Any, labels: Any = None, style: Any = None) -> Any:
        """Q(x), in the units of x. With class pairs, `labels` are the class numbers to return to.

        `style` has `style_size` numbers for each image, which are gains and biases on Q's channels. Zeros give Q(x).
        """
        inputs = self._inputs(self._to_unit(x), labels)
        return self._from_unit(self.q(inputs) if style is None else _restyled(self.q, inputs, style))

    @property
    def style_size(self) -> int:
        return sum(2 * one.output.shape[-1] for one in self.q.layers if isinstance(one, layers.GroupNormalization))

    def compile(self, optimizer: Any = None, **kwargs: Any) -> None:
        """Set up training; by default Adam with β₁ = 0.5. The losses are built in."""
        if kwargs.get("loss") is not None or kwargs.get("metrics"):
            raise InputError("AEG has its own losses and metrics; compile takes only an optimizer.")
        if optimizer is None:
            optimizer = keras.optimizers.Adam(_SIZES[self.size][2], beta_1=0.5)
        super().compile(optimizer, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Train as `keras.Model.fit` does.

        Args:
            x: An array of images, which is split as `domains` says; a pair of arrays, which are the
                two domains; or a dataset. A dataset yields `((batch of X, batch of Y),)`, or plain batches,
                each of which is halved.
            y: Class labels. Class pairs need them, and halves get the same share of each class from them.
        """
        if isinstance(x, np.ndarray | tuple | list) or ops.is_tensor(x):
            x, y = self._domains(x, y), None
        elif x is not None and self.domains == "class_pairs":
            raise InputError("domains='class_pairs' pairs images across the whole data, so give fit arrays x and y.")
        elif x is not None:
            x = self._first_batch_checked(x)
        return super().fit(x, y, *args, **kwargs)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        # One sum serves all four networks, since each term reaches only the weights it is meant for.
        # So Keras's own step trains the GAN, on every backend and with loss scaling.
        first, second, *labelled = x if isinstance(x, tuple | list) else (x[::2], x[::-1][::2])
        a, b, labels = self._to_unit(first), self._to_unit(second), labelled[0] if labelled else None
        if self._flip is not None:
            a, b = self._flip(a, training=training), self._flip(b, training=training)
        fake_b, same_b = self._together(self.p, labels, a, b)
        fake_a, same_a, cycled_a = self._together(self.q, labels, b, a, fake_b)
        terms = {
            "adversarial": 0.0,
            "cycle": _absolute(cycled_a, a) + _absolute(self.p(self._inputs(fake_a, labels)), b),
            "identity": _absolute(same_a, a) + _absolute(same_b, b),
            "discriminator": 0.0,
        }
        for judge, real, fake in ((self.d_x, a, fake_a), (self.d_y, b, fake_b)):
            frozen = [ops.stop_gradient(weight.value) for weight in judge.trainable_variables]
            terms["adversarial"] += _squared(judge.stateless_call(frozen, [], self._inputs(fake, labels))[0], 1)
            on_real, on_fake = self._together(judge, labels, real, ops.stop_gradient(fake))
            terms["discriminator"] += (_squared(on_real, 1) + _squared(on_fake, 0)) / 2
        for name, value in terms.items():
            self._means[name].update_state(value)
        generators = terms["adversarial"] + _CYCLE_WEIGHT * terms["cycle"] + _IDENTITY_WEIGHT * terms["identity"]
        return generators + terms["discriminator"]

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.dtype_policy.name,
            "input_shape": list(self.image_shape),
            "size": self.size,
            "space": space_config(self.space),
            "normalization": self.normalization,
            "seed": self.seed,
            **({"domains": self.domains} if self._format > 1 else {}),
            "format": self._format,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AEG":
        config = dict(config)
        config["_format"] = config.pop("format")
        if config["_format"] > _FORMAT:
            raise InputError("This AEG was saved by a newer kerascov; upgrade kerascov to load it.")
        return cls(**{**config, "space": InputSpace(**config["space"])})

    def _domains(self, x: Any, labels: Any) -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng(self.seed)
        if isinstance(x, tuple | list):
            if len(x) != 2 or labels is not None:
                raise InputError("Give fit one array of images, or exactly two (the domains) and no labels.")
            first, second = (self._checked(part) for part in x)
            size = max(len(first), len(second))  # the smaller domain repeats
            return first[np.arange(size) % len(first)], second[np.arange(size) % len(second)]
        x = self._checked(x)
        if len(x) < 2:
            raise InputError("AEG needs at least two images, one for each domain.")
        classes = None if labels is None else classes_of(labels, len(x))
        if self.domains == "halves":
            return halves(x, classes, rng)
        if classes is None:
            raise InputError("domains='class_pairs' needs labels: call fit(x, y). Without any, use domains='halves'.")
        return class_pairs(x, classes, rng)

    def _first_batch_checked(self, dataset: Any) -> Any:
        """Images on another scale would train without complaint, into a useless generator."""
        batches = (dataset[i] for i in [0]) if isinstance(dataset, keras.utils.PyDataset) else iter(dataset)
        first = next(batches, None)
        if first is None:
            raise InputError("The dataset is empty: there are no images.")
        for images in tree.flatten(first[0] if isinstance(first, tuple) else first):
            self._checked(images)
        if batches is dataset:  # a generator must get its first batch back
            return (batch for part in ([first], batches) for batch in part)
        return dataset

    def _checked(self, images: Any) -> np.ndarray:
        x = np.asarray(images, "float32")
        if self.image_shape[2:] == (1,) and x.shape[1:] == self.image_shape[:2]:
            x = x[..., None]
        if x.shape[1:] != self.image_shape or not len(x):
            raise InputError(f"This AEG takes images of shape {self.image_shape}; got an array of {x.shape}.")
        if not np.isfinite(x).all():
            raise InputError("The images hold NaN or infinity. Remove or fill those values.")
        check_bounds(self.space, x)
        return x

    def _to_unit(self, x: Any) -> Any:
        x = ops.reshape(ops.cast(x, "float32"), (-1, *self.image_shape))
        x = 2 * (x - self._low) / (self._high - self._low) - 1
        return _fitted(ops.reshape(x, (-1, *self.image_shape, 1)[:4]), self._inner_shape)

    def _from_unit(self, x: Any) -> Any:
        x = ops.reshape(_fitted(ops.cast(x, "float32"), (*self.image_shape, 1)[:3]), (-1, *self.image_shape))
        return ops.clip((x + 1) / 2 * (self._high - self._low) + self._low, self._low, self._high)

    def _inputs(self, images: Any, labels: Any) -> Any:
        if self.domains == "halves":
            return images
        if labels is not None and any(size != 1 for size in ops.convert_to_tensor(labels).shape[1:]):
            raise InputError("labels must be one class number for each image. For one-hot rows, pass y.argmax(axis=1).")
        return [images, _class_code(-ops.ones_like(images[:, 0, 0, 0]) if labels is None else labels)]

    def _together(self, network: keras.Model, labels: Any, *batches: Any) -> list[Any]:
        """One call for several batches, which halves the time to compile. No layer mixes images."""
        images = ops.concatenate([ops.cast(batch, "float32") for batch in batches])
        outputs = network(self._inputs(images, None if labels is None else ops.concatenate([labels] * len(batches))))
        ends = list(itertools.accumulate((ops.shape(batch)[0] for batch in batches), initial=0))
        return [outputs[start:stop] for start, stop in itertools.pairwise(ends)]


def _fitted(x: Any, shape: tuple[int, ...]) -> Any:
    """Images at another size, and turned from grey to colour or back."""
    if x.shape[3] != shape[2]:
        x = ops.repeat(ops.mean(x, axis=3, keepdims=True), shape[2], axis=3)
    same = tuple(x.shape[1:3]) == tuple(shape[:2])
    return x if same else ops.image.resize(x, tuple(shape[:2]), data_format="channels_last")


def _squared(scores: Any, target: int) -> Any:
    return ops.mean(ops.square(ops.cast(scores, "float32") - target))


def _absolute(made: Any, real: Any) -> Any:
    return ops.mean(ops.abs(ops.cast(made, "float32") - real))


class SampleGrid(keras.callbacks.Callback):
    """A callback that draws, after each epoch, how an `AEG` translates and reconstructs a few images.

    Args:
        x: The images to draw.
        folder: Where to save `epoch_001.png` and so on.
        n: How many of the images to draw.
        labels: Their classes. An AEG of class pairs translates only images whose labels it is given.

    Example:
        ```python
        aeg = kc.generative.AEG((8, 8, 1))
        aeg.compile()
        aeg.fit(x_train, y_train, epochs=20, callbacks=[kc.generative.SampleGrid(x, "samples")])
        ```
    """

    def __init__(self, x: Any, folder: storage.PathLike, n: int = 8, *, labels: Any = None) -> None:
        super().__init__()
        self._x, self._folder = np.array(x[: whole_number("n", n)], "float32"), Path(folder)
        self._labels = None if labels is None else classes_of(labels, len(x))[:n]

    def on_train_begin(self, logs: Any = None) -> None:
        if not isinstance(self.model, AEG):
            raise InputError(f"SampleGrid shows the images of an AEG; this is a {type(self.model).__name__}.")
        self._x = self.model._checked(self._x)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        from kerascov._src.core.plots import gallery

        aeg, x, labels = self.model, self._x, self._labels
        rows = {"original": x, "translated": aeg.translate(x, labels), "reconstructed": aeg(x, labels=labels)}
        figure = gallery({name: aeg.space.to_images(ops.convert_to_numpy(x)) for name, x in rows.items()})
        with storage.atomic(self._folder / f"epoch_{epoch + 1:03d}.png") as draft:
            figure.savefig(draft)
