"""The truth tests hold kerascov against plain `predict`, on random problems and through documented names only."""

import pytest


def pytest_collection_modifyitems(config, items):
    """A search draws fresh problems, so it leaves out the known faults and the tests that draw nothing."""
    if config.getoption("hypothesis_profile") == "search":
        items[:] = [item for item in items if item.get_closest_marker("hypothesis") and not _is_known(item)]


def _is_known(item: pytest.Item) -> bool:
    return item.get_closest_marker("xfail") is not None
