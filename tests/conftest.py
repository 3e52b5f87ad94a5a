import functools
import os
import shutil
import signal
from importlib import import_module

import pytest
from hypothesis import HealthCheck, settings

from polystage.platforms.cpu.mkl import warm_up_mkl
from tests.support.gemma import write_gemma3
from tests.support.tiny import write_model
from tests.support.tiny_speech import write_spark, write_whole_drama
from tests.support.tiny_vision import QWEN, write_glm, write_glm_moe, write_idefics, write_qwen

warm_up_mkl()
# Or a stray call would start a Ray with its own defaults, which reach beyond this machine.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
# A shell's background job ignores Ctrl-C, and so would the servers that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
WRITERS = {"glm": write_glm, "idefics": write_idefics, "spark": write_spark, "drama": write_whole_drama}
WRITERS |= {"glm-moe": write_glm_moe} | {name: functools.partial(write_qwen, name) for name in QWEN}
WRITERS["gemma3-nested"] = write_gemma3
# Imported on use, so that the other tests run without diffusers.
WRITERS["helios"] = lambda *given, **options: import_module("tests.support.tiny_video").write_helios(*given, **options)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function from a name in ``MODELS`` or ``WRITERS`` to a folder that tests must not change."""

    @functools.cache
    def write(name, **options):
        folder = tmp_path_factory.mktemp(name)
        return WRITERS[name](folder, **options) if name in WRITERS else write_model(folder, name, **options)

    return write


@pytest.fixture
def editable(tiny, tmp_path):
    """The same, as a copy that the test may damage."""
    return lambda name="llama", **options: shutil.copytree(tiny(name, **options), tmp_path / name)
