"""The papers' data sets, as `(x_train, y_train), (x_test, y_test)`: float32 images from 0 to 1, and int32 classes.

Without a `path`, a loader downloads its usual files to Keras's cache, once. A `path` is those files, or an `.npz`
with x_train, y_train, x_test and y_test.
"""

import tarfile
import zlib
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import keras
import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.core.storage import PathLike
from kerascov._src.io import arrays, datasets

Split = tuple[np.ndarray, np.ndarray]
Splits = tuple[Split, Split]

_GREY, _COLOUR = (28, 28, 1), (32, 32, 3)
_KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_SVHN = "http://ufldl.stanford.edu/housenumbers/"
# Addresses and checksums. CIFAR-10 is its binary version, since the one that Keras fetches is a pickle.
_DOWNLOADS: dict[str, dict[str, str]] = {
    "mnist": {_KERAS + "mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"},
    "fashion-mnist": {
        _KERAS + "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        _KERAS + "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        _KERAS + "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        _KERAS + "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
    "cifar10": {"https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    "svhn": {
        _SVHN + "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
        _SVHN + "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
    },
}


def fashion_mnist_sample() -> Splits:
    """Load the first 7,000 training and 1,000 test images of Fashion-MNIST, with no download.

    Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf, © 2017 Zalando SE, MIT licence.

    Returns:
        `(x_train, y_train), (x_test, y_test)`: float32 images from 0 to 1, and int32 classes.

    Example:
        ```python
        (x_train, y_train), (x_test, y_test) = kc.zoo.fashion_mnist_sample()
        ```
    """
    with resources.as_file(resources.files(__package__) / "data/fashion_mnist_sample.npz") as path:
        return fashion_mnist(path)


def mnist(path: PathLike | None = None) -> Splits:
    """Load MNIST (LeCun, Cortes and Burges): digits of 28 × 28 × 1.

    Args:
        path: An `.npz` file or a folder of IDX files. Without one, the data is downloaded once.

    Returns:
        `(x_train, y_train), (x_test, y_test)`: float32 images from 0 to 1, and int32 classes.

    Example:
        ```python
        (x_train, y_train), (x_test, y_test) = kc.zoo.mnist()
        ```
    """
    return _load("mnist", path, _GREY, _common)


def fashion_mnist(path: PathLike | None = None) -> Splits:
    """Load Fashion-MNIST (Xiao, Rasul and Vollgraf): clothes of 28 × 28 × 1.

    Args:
        path: An `.npz` file or a folder of IDX files. Without one, the data is downloaded once.

    Returns:
        `(x_train, y_train), (x_test, y_test)`: float32 images from 0 to 1, and int32 classes.

    Example:
        ```python
        (x_train, y_train), (x_test, y_test) = kc.zoo.fashion_mnist()
        ```
    """
    return _load("fashion-mnist", path, _GREY, _common)


def cifar10(path: PathLike | None = None) -> Splits:
    """Load CIFAR-10 (Krizhevsky, Nair and Hinton): photographs of 32 × 32 × 3.

    Args:
        path: An `.npz` file, or the binary version's archive or folder. Without one, the data is downloaded once.

    Returns:
        `(x_train, y_train), (x_test, y_test)`: float32 images from 0 to 1, and int32 classes.

    Example:
        ```python
        (x_train, y_train), (x_test, y_test) = kc.zoo.cifar10()
        ```
    """
    return _load("cifar10", path, _COLOUR, _cifar)


def svhn(path: PathLike | None = None) -> Splits:
    """Load SVHN (Netzer et al.): cropped house numbers of 32 × 32 × 3.

    Args:
        path: An `.npz` file, or the folder of its `.mat` files. Without one, the data is downloaded once.

    Returns:
        `(x_train, y_train), (x_test, y_test)`: float32 images from 0 to 1, and int32 classes.

    Example:
        ```python
        (x_train, y_train), (x_test, y_test) = kc.zoo.svhn()
        ```
    """
    return _load("svhn", path, _COLOUR, _matlab)


def _load(name: str, path: PathLike | None, shape: tuple[int, ...], read: Callable[[Path, str], Split]) -> Splits:
    source = _downloaded(name) if path is None else Path(path).expanduser()
    if not source.exists():
        raise InputError(f"There is no data at {source}.")
    if source.is_file() and arrays.kind_of(source) == "npz":
        read = _common

    def split(part: str) -> Split:
        x, y = read(source, part)
        if x.dtype != np.uint8 or x.shape[1:] not in (shape, shape[:2] * (shape[2] == 1)):
            raise InputError(f"{name} has 8-bit images of shape {shape}, but {source} holds {x.dtype} {x.shape[1:]}.")
        if y.size != len(x) or not np.isin(y, range(10)).all():
            raise InputError(f"{source} must hold a label from 0 to 9 for each of its {len(x):,} {part} images.")
        return x.reshape(-1, *shape) / np.float32(255), y.ravel().astype(np.int32)

    return split("train"), split("test")


def _downloaded(name: str) -> Path:
    folder = "datasets" if name == "mnist" else f"datasets/{name}"  # where Keras's own loaders look too
    files = []
    for address, checksum in _DOWNLOADS[name].items():
        try:
            files.append(Path(keras.utils.get_file(origin=address, file_hash=checksum, cache_subdir=folder)))
        except Exception as error:  # Keras raises a bare Exception for a failed download
            raise InputError(
                f"{address} could not be fetched ({str(error)[:200]}). Download {name} elsewhere and give its path."
            ) from error
    return files[0] if len(files) == 1 else files[0].parent


def _common(path: Path, part: str) -> Split:
    found = datasets.read(path, datasets.Request(), (part,))
    if found is None or found.y is None:
        raise InputError(f"{path} has no labelled {part} part. Give an .npz with x_{part} and y_{part}, or IDX files.")
    return found.x[:], found.y


def _cifar(path: Path, part: str) -> Split:
    pattern = "test_batch.bin" if part == "test" else "data_batch_?.bin"
    if path.is_dir():
        blocks = [file.read_bytes() for file in sorted(path.rglob(pattern))]
    else:
        try:
            with tarfile.open(path) as archive:
                members = sorted((m for m in archive if Path(m.name).match(pattern)), key=lambda m: m.name)
                arrays.check_size(path, sum(member.size for member in members))
                blocks = [
                    file.read() for member in members if member.isfile() and (file := archive.extractfile(member))
                ]
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is damaged, or is not cifar-10-binary.tar.gz: {error}") from error
    record = 1 + 3 * 32 * 32
    if not blocks or any(len(block) % record for block in blocks):
        raise InputError(
            f"{path} has no whole {pattern}. Use CIFAR-10's binary version: the Python one is a pickle, "
            "which is never loaded."
        )
    rows = np.frombuffer(b"".join(blocks), np.uint8).reshape(-1, record)
    return rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, 0]


def _matlab(path: Path, part: str) -> Split:
    from scipy.io import matlab

    file = (path if path.is_dir() else path.parent) / f"{part}_32x32.mat"
    try:
        stored = matlab.loadmat(str(file), variable_names=("X", "y"))
        return np.moveaxis(stored["X"], -1, 0), np.where(stored["y"] == 10, 0, stored["y"])  # the digit 0 is class 10
    except (OSError, ValueError, KeyError, zlib.error, matlab.MatReadError) as error:
        raise InputError(f"{file} is missing or damaged ({error!r}). Give the folder of SVHN's two files.") from error
