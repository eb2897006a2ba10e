"""Runs shards as Ray tasks. Ray schedules them, and repeats those whose worker died."""

import collections
import functools
import io
import itertools
import logging
import os
import socket
import tempfile
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import keras

from kerascov._src import backend
from kerascov._src.backend import adapted, layers
from kerascov._src.backend.calling import preprocessor_of
from kerascov._src.core.errors import InputError, KerascovWarning, warn
from kerascov._src.core.identity import fingerprint
from kerascov._src.problem.checks import check_same_outputs, is_black_box, keras_model, unwrapped

_MOST_KEPT = 3
_MODELS: dict[str, Any] = {}


def packed(work: Any) -> bytes:
    """Anything that Ray could send, with the models inside it."""
    from ray import cloudpickle

    class Packer(cloudpickle.CloudPickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, keras.Model):
                model = unwrapped(item)
                token = backend.memo(model, "shipping").setdefault("token", uuid.uuid4().hex)
                contents, *rest = _parts(model)
                return _kept, (f"{token} {fingerprint(model.weights)} {_besides_weights(contents)}", contents, *rest)
            if isinstance(item, keras.Layer):  # one of a model's layers, given as layers=
                return str, (item.name,)
            return super().reducer_override(item)

    file = io.BytesIO()
    try:
        Packer(file).dump(work)
    except Exception as error:
        raise InputError(
            f"The work cannot be sent to Ray's workers: {error}. Keep open files, locks and datasets out of your own "
            "criteria, attacks and mutators, or leave out ray=."
        ) from error
    return file.getvalue()


def check_travels(model: Any, sample: Any) -> None:
    """Refuse a model that would arrive changed, or not at all."""
    model = keras_model(model)
    if is_black_box(model):
        raise InputError("Ray cannot send a black box to its workers. Leave out ray=.")
    known = backend.memo(model, "shipping")
    try:
        if "travels" not in known:
            check_same_outputs(model, _opened(*_parts(model)), sample)
            known["travels"] = True
    except Exception as error:
        raise InputError(
            f"The model cannot be sent to Ray's workers, since it does not survive saving as a .keras file: "
            f"{str(error).strip()[-300:]} Give its custom classes a complete get_config(), and its Lambda layers named "
            "functions, or leave out ray=."
        ) from error


def _parts(model: Any) -> tuple[bytes, dict[str, Any], list[str]]:
    names = [layer.name for layer in _network(model)]
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        return Path(folder, "model.keras").read_bytes(), layers.custom_objects(model), names


def _network(model: Any) -> list[Any]:
    """The layers outside a KerasHub preprocessor, which makes some of its own only when it is first called."""
    preprocessor = preprocessor_of(model)
    skipped = set(map(id, backend.layers_of(preprocessor))) if isinstance(preprocessor, keras.Layer) else set()
    return [layer for layer in backend.layers_of(model) if id(layer) not in skipped]


def _besides_weights(contents: bytes) -> list[int]:
    """Checksums of the settings and vocabularies, which can change while the weights stay."""
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        return [file.CRC for file in archive.infolist() if file.filename.startswith(("config.json", "assets/"))]


def _kept(identity: str, *sent: Any) -> Any:
    """In a worker. A model that comes again unchanged keeps its traces."""
    _MODELS[identity] = _MODELS.pop(identity, None) or _opened(*sent)
    if len(_MODELS) > _MOST_KEPT:
        del _MODELS[next(iter(_MODELS))]
    return _MODELS[identity]


def _opened(contents: bytes, custom: dict[str, Any], names: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder, adapted.exact_vocabularies():
        Path(folder, "model.keras").write_bytes(contents)
        model = keras.saving.load_model(Path(folder, "model.keras"), custom, compile=False, safe_mode=True)
    # Keras numbers the sublayers of custom classes afresh, and neurons are found by name.
    for layer, name in zip(_network(model), names, strict=True):
        layer.name = name
    return model


_CONNECT_SECONDS = 3
_RETRIES = 3
# Results are taken in order, so enough shards must be under way to keep workers busy behind a slow one.
_SHARDS_PER_WORKER = 8
_THREAD_POOLS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PASSED_ON = ("KERASCOV_XLA", "TF_ENABLE_ONEDNN_OPTS", "TF_CPP_MIN_LOG_LEVEL")
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second binds to loopback
_GROWING = {"tensorflow": ("TF_FORCE_GPU_ALLOW_GROWTH", "true"), "jax": ("XLA_PYTHON_CLIENT_PREALLOCATE", "false")}

_connected_to: str | None = None
_at_hand: dict[str, Any] = {}  # in a worker: what the shards of the present call share


def shard_size(batch_size: int) -> int:
    """Inputs per shard. It never depends on the cluster, so neither does any result."""
    return max(8, batch_size // 4)


def check_ray(ray: Any) -> str | None:
    if ray is not None and (not isinstance(ray, str) or not ray):
        raise InputError(f"ray must be 'local', 'auto' or a cluster's address such as 'head:6379'; got {ray!r}.")
    return ray


def connected(ray: Any) -> "Cluster | None":
    return Cluster(ray) if check_ray(ray) else None


class Cluster:
    """A worker takes one GPU if the cluster has any that its backend can use, and otherwise one core."""

    def __init__(self, address: str) -> None:
        self._ray = _connect(address)
        resources = self._ray.cluster_resources()
        gpus, cores = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
        if gpus and not _uses_gpus(self._ray, self._ray.get_runtime_context().gcs_address):
            gpus = 0
        self._window = _SHARDS_PER_WORKER * max(gpus or cores, 1)
        self._task = _remote(self._ray, _work, on_gpu=gpus > 0)
        self._shared: tuple[Any, str, Any] = None, "", None
        self._warned: set[str] = set()

    def map(
        self,
        function: Callable[[Any, Any], Any],
        shared: Any,
        shards: Iterable[Any],
        after_interrupt: Callable[[Any], Any] | None = None,
    ) -> Iterator[Any]:
        """`function(shared, shard)` for each shard, once and in order. Shards are read as workers need them.

        `shared` reaches each worker once. After Ctrl-C, `after_interrupt(shard)` stands in for the shards left.
        """
        if self._shared[0] is not shared:
            self._shared = shared, uuid.uuid4().hex, self._ray.put(packed(shared))
        _, key, parcel = self._shared
        shards = iter(shards)
        pending: collections.deque[tuple[Any, Any]] = collections.deque()
        try:
            while True:
                for shard in itertools.islice(shards, self._window - len(pending)):
                    # Inside a list, Ray passes the reference and not the contents.
                    pending.append((shard, self._task.remote(function, key, [parcel], shard)))
                if not pending:
                    return
                try:
                    result = self._result(pending[0][1])
                except KeyboardInterrupt:
                    if after_interrupt is None:
                        raise
                    break
                pending.popleft()
                yield result
        finally:
            for _, task in pending:
                self._ray.cancel(task)
        yield from map(after_interrupt, itertools.chain((shard for shard, _ in pending), shards))

    def _result(self, task: Any) -> Any:
        try:
            result, doubts = self._ray.get(task)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise error.cause from None
            raise
        for message in doubts:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)
        return result


def _remote(ray: Any, function: Callable[..., Any], on_gpu: bool) -> Any:
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | {"KERAS_BACKEND": backend.NAME}
    variables.update([_GROWING[backend.NAME]] if on_gpu else dict.fromkeys(_THREAD_POOLS, "1"))
    return ray.remote(
        num_cpus=1, num_gpus=int(on_gpu), max_calls=0, max_retries=_RETRIES, runtime_env={"env_vars": variables}
    )(function)


@functools.cache
def _uses_gpus(ray: Any, address: str) -> bool:
    """Decided once for a cluster. Ray counts cards, so a worker is asked: the caller's machine may have none."""
    log = logging.getLogger("kerascov").error  # the command line hides all lower levels
    if not ray.get(_remote(ray, backend.accelerators, on_gpu=True).remote()):
        log(f"The workers' {backend.NAME} cannot use Ray's GPUs, so they use cores. Install its CUDA build for them.")
        return False
    here = (node for node in ray.nodes() if node["Alive"] and node["NodeManagerHostname"] == socket.gethostname())
    if any(node["Resources"].get("GPU") for node in here) and not backend.share_gpu():
        log(
            "This process has reserved most of the GPU's memory, so Ray's workers may run out of it. Set "
            f"{'='.join(_GROWING[backend.NAME])} before starting Python, or leave out ray=."
        )
    return True


def _work(function: Callable[[Any, Any], Any], key: str, parcel: list[Any], shard: Any) -> tuple[Any, list[str]]:
    import ray

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KerascovWarning)
        if key not in _at_hand:
            _at_hand.clear()
            _at_hand[key] = ray.cloudpickle.loads(ray.get(parcel[0]))  # the caller's own objects, never a file
        result = function(_at_hand[key], shard)
    return result, [str(one.message) for one in caught if one.category is KerascovWarning]


def _connect(address: str) -> Any:
    global _connected_to
    with mock.patch.dict(os.environ, _LOCAL if address == "local" else {}):
        try:
            import ray
        except ImportError as error:
            raise InputError("ray= needs Ray. Install it with: pip install 'kerascov[ray]'") from error
        if ray.is_initialized():
            if address not in ("local", "auto", _connected_to, ray.get_runtime_context().gcs_address):
                raise InputError(
                    f"This process is connected to another Ray cluster than {address}. Call ray.shutdown() first, or "
                    "pass ray='auto' to use that one."
                )
        elif address == "local":
            with (
                mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),  # if imported earlier
                # Even with the dashboard and statistics off, this process asks cloud providers where it runs.
                mock.patch.object(ray._private.node.Node, "start_api_server"),
            ):
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
            _connected_to = address
        else:
            try:
                if address != "auto":
                    _knock(address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head` and give its "
                    "HOST:PORT, or use ray='local'."
                ) from error
            _connected_to = address
    return ray


def _knock(address: str) -> None:
    """Ray itself retries a dead address for minutes."""
    place = urlsplit(address if "://" in address else f"//{address}")
    if not place.hostname or not place.port:
        raise ValueError("it has no port")
    socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
