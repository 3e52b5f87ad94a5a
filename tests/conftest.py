import functools
import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests.support.tiny import write_model

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function from a name in ``MODELS`` to a folder that tests must not change."""
    return functools.cache(lambda name, **options: write_model(tmp_path_factory.mktemp(name), name, **options))


@pytest.fixture
def editable(tiny, tmp_path):
    """The same, as a copy that the test may damage."""
    return lambda name="llama", **options: shutil.copytree(tiny(name, **options), tmp_path / name)
