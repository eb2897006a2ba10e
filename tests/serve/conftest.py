import pytest

import kerascov as kc


@pytest.fixture(scope="session")
def guarded(trained, fashion):
    x = fashion[0][0]
    return kc.serving.guard(trained, x[:2000], 0.02, held_out=x[4096:])


@pytest.fixture(scope="session")
def exported(guarded, tmp_path_factory):
    return kc.serving.export(guarded, tmp_path_factory.mktemp("models") / "fashion")
