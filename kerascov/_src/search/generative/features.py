"""CAGFuzz's filter: a mutant must look like its seed to a network other than the one under test."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.core.errors import InputError, Remedy, real_number, whole_number
from kerascov._src.core.storage import PathLike
from kerascov._src.io.models import image_features
from kerascov._src.measure.probe import Probe, View
from kerascov._src.problem import data
from kerascov._src.problem.checks import conform, declared_inputs, explained, keras_model
from kerascov._src.problem.threats.space import InputSpace, check_bounds
from kerascov._src.search.generative.aeg import classes_of

Reader = Callable[[np.ndarray], np.ndarray]

_VGG_FILE = "vgg19_weights_tf_dim_ordering_tf_kernels.h5"
_LAYER = Remedy("layer=.", "--filter-layer.")
_VGG_MEAN = (103.939, 116.779, 123.68)
_MOST_IMAGES_PAIRED = 2000


class DeepFeatureFilter:
    """CAGFuzz's filter: a mutant must look like its seed to a network other than the one under test.

    Args:
        extractor: A Keras model with one input, or the name of a KerasHub image backbone, such as
            "timm/resnet18.a1_in1k", whose pooled features are read. Of "keras/vgg_19_imagenet" and
            "timm/vgg19.tv_in1k", fc7 is read. By default, the VGG-19 of `keras.applications` (550 MB).
        layer: The name or path of the layer to read. By default VGG-19's "fc2" (the paper's fc7), or the extractor's
            output; if that is a softmax or one number, the input of its last dense layer.
        weights: A file with VGG-19's weights, dense layers included, in place of the download.
        threshold: A mutant passes if the cosine between its features and the seed's is above this. The default of 0.9
            belongs to the default VGG-19. For any other extractor or weights, call `calibrate`.
        top_k: The most candidates of one seed to keep, the most similar first.
        extractor_space: How the extractor's inputs relate to pixels. By default, as the data's do. Images are resized
            to fit it, by nearest neighbour, and grey is repeated to colour.

    Example:
        ```python
        judge = kc.generative.DeepFeatureFilter(other_model).calibrate(x_train, y_train)
        passes = judge.similarity(x, threat.sample(x)) > judge.threshold
        ```
    """

    def __init__(
        self,
        extractor: Any = None,
        layer: str | None = None,
        *,
        weights: PathLike | None = None,
        threshold: float = 0.9,
        top_k: int = 5,
        extractor_space: InputSpace | None = None,
    ) -> None:
        self.threshold = real_number("threshold", threshold, -1, 1)
        self.top_k = whole_number("top_k", top_k)
        if extractor is None:
            extractor, layer = _vgg19(weights), layer or "fc2"
            layout = keras.config.image_data_format()
            extractor_space = extractor_space or InputSpace((0, 255), _VGG_MEAN, 1, "bgr", layout)
        elif weights is not None:
            raise InputError("weights= is for the default VGG-19. Load your own extractor's weights into it.")
        elif isinstance(extractor, str):
            if Path(extractor).is_file():
                raise InputError(f"{extractor} is a file. Pass the model in it: kc.load_model({extractor!r}).")
            extractor, extractor_space = image_features(extractor), extractor_space or InputSpace((0, 255))
        self.extractor, self.layer, self.extractor_space = keras_model(extractor), layer, extractor_space
        if len(declared_inputs(self.extractor)) > 1:
            raise InputError("The extractor must take one input, the image.")

    def features(self, x: Any, *, space: InputSpace | None = None, batch_size: int | None = None) -> np.ndarray:
        """One vector of length 1 (or 0) per image, so that a dot product is a cosine.

        `space` describes `x`; by default it holds pixels in [0, 1].
        """
        x, space = np.asarray(x, "float32"), space or InputSpace()
        if x.ndim < 2 or not len(x):
            raise InputError(f"Expected a batch of images; got an array of shape {x.shape}.")
        if self.extractor_space is not None:
            check_bounds(space, x)
        return self._reader(x[:2], space, batch_size)(x)

    def similarity(
        self, a: Any, b: Any, *, space: InputSpace | None = None, batch_size: int | None = None
    ) -> np.ndarray:
        """The cosine between each image of `a` and the one at its position in `b`."""
        if len(a) != len(b):
            raise InputError(f"a and b must hold equally many images; got {len(a)} and {len(b)}.")
        first, second = (self.features(x, space=space, batch_size=batch_size) for x in (a, b))
        return np.einsum("ij,ij->i", first, second)

    def keep(self, similarity: Any) -> np.ndarray:
        """The positions of one seed's candidates that pass, most similar first."""
        similarity = np.asarray(similarity)
        best = np.argsort(-similarity, kind="stable")[: self.top_k]
        return best[similarity[best] > self.threshold]

    def pass_rate(
        self, x: Any, y: Any, *, space: InputSpace | None = None, batch_size: int | None = None, seed: int = 0
    ) -> float:
        """The share of pairs from different classes that pass, among 2,000 of the images at most."""
        return float((self._across_classes(x, y, space, batch_size, seed) > self.threshold).mean())

    def calibrate(
        self,
        x: Any,
        y: Any,
        share: float = 0.01,
        *,
        space: InputSpace | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> "DeepFeatureFilter":
        """Set the threshold so that `share` of the pairs from different classes pass."""
        share = real_number("share", share, 0, 1)
        cosines = np.sort(self._across_classes(x, y, space, batch_size, seed))[::-1]
        passing = int(share * len(cosines))
        if share and not passing:
            raise InputError(f"{len(cosines)} pairs are too few to find a share of {share:g}. Give more images.")
        threshold = float(cosines[passing]) if passing < len(cosines) else -1.0
        if threshold > 1 - 1e-6:
            raise InputError(
                "The extractor gives different classes the same features. Use another, or name another layer with",
                _LAYER,
            )
        self.threshold = threshold
        return self

    def _across_classes(
        self, x: Any, y: Any, space: InputSpace | None, batch_size: int | None, seed: int
    ) -> np.ndarray:
        x, y = np.asarray(x), np.asarray(y)
        if x.shape[:1] != y.shape[:1] or not y.ndim or not len(y):
            raise InputError(f"Give images and one label for each; got the shapes {x.shape} and {y.shape}.")
        y = classes_of(y, len(x))
        chosen = np.random.default_rng(whole_number("seed", seed, 0)).permutation(len(y))[:_MOST_IMAGES_PAIRED]
        different = np.triu(y[chosen, None] != y[chosen])
        if not different.any():
            raise InputError("All the images are of one class. Give at least two classes.")
        vectors = self.features(x[chosen], space=space, batch_size=batch_size)
        return (vectors @ vectors.T)[different]

    def _reader(self, sample: np.ndarray, space: InputSpace, batch_size: int | None = None) -> Reader:
        """`features` with the set-up done once, for a fuzzer that calls it in every round."""
        prepared = conform(self.extractor, self.extractor_inputs(sample, space))
        read, size = self._layer_reader(prepared), data.check_batch_size(batch_size, prepared)

        def features(x: np.ndarray) -> np.ndarray:
            parts = [read(self.extractor_inputs(x[i : i + size], space)) for i in range(0, len(x), size)]
            vectors = np.concatenate(parts).reshape(len(x), -1)
            if not np.isfinite(vectors).all():
                raise InputError("The extractor's features are NaN or infinite. Check the images and its weights.")
            if vectors.shape[1] == 1:
                raise InputError("The layer read has one feature, too few for a cosine. Name a wider one with", _LAYER)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            return vectors / np.where(lengths > 0, lengths, 1)

        return features

    def _layer_reader(self, sample: np.ndarray) -> Reader:
        model, layer = self.extractor, self.layer
        if layer is None:

            def outputs(x: Any, _: Any) -> Any:
                return [ops.cast(head, "float32") for head in tree.flatten(backend.call(model, x))]

            run = backend.compile(outputs, model, key="extractor outputs")
            with explained(sample):
                first, *others = run(sample)
            if others:
                raise InputError("The extractor has several outputs. Name the one to read with", _LAYER)
            is_softmax = (first >= 0).all() and np.allclose(first.sum(axis=-1), 1, atol=1e-2)
            if not is_softmax and first[0].size > 1:  # the cosine of two numbers tells only their signs
                return lambda x: run(x)[0]
            layer = "penultimate"
        probe = Probe(model, sample)
        views = [View(probe.taps.layout(layer, "element"))]
        return lambda x: probe.read(x, views)["values0"]

    def extractor_inputs(self, x: np.ndarray, space: InputSpace) -> np.ndarray:
        """Images that `space` describes, in the extractor's size and units."""
        declared = declared_inputs(self.extractor)
        wanted = tuple(declared[0].shape[1:]) if declared else x.shape[1:]
        if self.extractor_space is None and wanted == x.shape[1:]:
            return x
        target, images = self.extractor_space or space, space.to_images(x)
        if len(wanted) not in (2, 3):
            raise InputError(f"The extractor takes inputs of shape {wanted}, but the images have {x.shape[1:]}.")
        first = target.data_format == "channels_first" and len(wanted) == 3
        height, width, channels = (*wanted[1:], wanted[0]) if first else (*wanted, 1)[:3]
        for axis, size in ((1, height), (2, width)):
            if size not in (None, images.shape[axis]):
                images = images.take(((np.arange(size) + 0.5) * images.shape[axis] / size).astype(int), axis)
        if images.shape[3] == 1 and channels:
            images = images.repeat(channels, axis=3)
        return target.from_images(images)


def _vgg19(weights: PathLike | None) -> keras.Model:
    if weights is not None and weights != "imagenet":
        if not Path(weights).is_file():
            raise InputError(f"There is no weights file at {weights}.")
        try:
            return keras.applications.VGG19(weights=os.fspath(weights))
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"{weights} does not hold the weights of the whole VGG-19, dense layers included, as "
                f"Keras's {_VGG_FILE} does. ({str(error)[:200]})"
            ) from error
    cached = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "models" / _VGG_FILE
    if not cached.exists():
        print(f"DeepFeatureFilter: downloading VGG-19's ImageNet weights (550 MB) to {cached}", file=sys.stderr)
    try:
        return keras.applications.VGG19(weights="imagenet")
    except Exception as error:  # Keras raises a bare Exception for a failed download
        raise InputError(
            f"VGG-19's ImageNet weights could not be fetched ({str(error)[:200]}). Copy {_VGG_FILE} from a "
            "machine with internet access and pass DeepFeatureFilter(weights=path). Or use another network: "
            "DeepFeatureFilter('timm/resnet18.a1_in1k'), or DeepFeatureFilter(extractor=model) for one of your own."
        ) from error
