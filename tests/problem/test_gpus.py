"""On a local Ray instance that is told it has a GPU."""

import os

import pytest
import ray

from kerascov._src import backend
from kerascov._src.problem import cluster
from kerascov._src.problem.cluster import Cluster

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", autouse=True)
def with_a_card():
    ray.shutdown()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
        cluster._connect("local")
    yield
    ray.shutdown()
    cluster._uses_gpus.cache_clear()


def in_a_worker():
    """(its GPUs, whether it takes their memory gradually)"""
    cluster._uses_gpus.cache_clear()
    name, value = cluster._GROWING[backend.NAME]
    return next(Cluster("local").map(lambda *_: (len(ray.get_gpu_ids()), os.environ.get(name) == value), 0, [0]))


@pytest.mark.skipif(bool(backend.accelerators()), reason="the backend can use this GPU")
def test_a_gpu_that_the_backend_cannot_use_is_not_counted(caplog):
    cluster._uses_gpus.cache_clear()
    assert not cluster._uses_gpus(ray, "local")
    assert "cannot use Ray's GPUs" in caplog.text


@pytest.mark.parametrize("shares", [True, False])
def test_workers_share_the_callers_gpu_or_the_way_to_do_so_is_named(monkeypatch, caplog, shares):
    monkeypatch.setattr(backend, "accelerators", lambda: 1)
    monkeypatch.setattr(backend, "share_gpu", lambda: shares)
    assert in_a_worker() == (1, True)
    assert ("=".join(cluster._GROWING[backend.NAME]) in caplog.text) != shares
