"""The truth tests hold kerascov against plain `predict`, on random problems and through documented names only."""

import pytest
from hypothesis import is_hypothesis_test

pytest.register_assert_rewrite("tests.truth.properties")


def pytest_collection_modifyitems(config, items):
    """A search draws fresh problems, so it leaves out the tests that draw nothing."""
    if config.getoption("hypothesis_profile") == "search":
        items[:] = [item for item in items if is_hypothesis_test(item.obj)]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """A command without --out writes to the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save(run, tmp_path_factory):
    """Writes a case's files into a folder of their own, for each draw anew."""
    from tests.truth.commands import Saved
    from tests.truth.problems import Problem

    return lambda case, files: Saved(Problem(case), files, tmp_path_factory.mktemp("case"), run)


@pytest.fixture
def gates(run, tmp_path_factory):
    from tests.truth.gates import Gates

    return lambda *models_and_data, **options: Gates(*models_and_data, run, tmp_path_factory.mktemp("gate"), **options)
