"""The catalogue, plug-ins, and starting on a node that has a vendor's package without its cards."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from polystage.platforms import registry
from polystage.platforms.base import Severity
from polystage.platforms.cards import GIB
from polystage.platforms.errors import PolystageError
from tests.support.distributions import write_distribution

PLUG_IN = """
import torch
from polystage.platforms.base import Platform
from polystage.platforms.cards import Card, Device

CARD = Card("acme-1", "acme", 100, 1, ("float32",))

class Acme(Platform):
    name, device_type, resource, mask, backend = "acme", "cpu", "ACME", None, "gloo"
    def cards(self): return {CARD.name: CARD}
    def discover(self): return [Device(CARD, "3", 90)]
    def activate(self, card_id): return torch.device("cpu")
    def free_memory(self, device): return 90

class Blind(Acme):
    name = "blind"
    def discover(self): raise OSError("no driver")
"""


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # no vendor's tools

    def install(**points):
        write_distribution(tmp_path, "acme_cards", PLUG_IN, registry.GROUP, **points)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("acme_cards", None)
    registry.get_platform.cache_clear()


def test_the_catalogue():
    cards = registry.catalogue()
    narrow = {name for name, card in cards.items() if "bfloat16" not in card.dtypes}
    assert narrow == {"ascend-310p", "nvidia-t4", "nvidia-v100", "nvidia-v100-32g"}
    assert cards.keys() - narrow == {
        *("ascend-910b", "ascend-910b-32g", "ascend-910c", "kunlun-p800"),
        *("nvidia-a100", "nvidia-a100-40g", "nvidia-h100"),
    }
    for name, card in cards.items():
        assert card.name == name and name.startswith(card.platform)
        assert card.dtypes[-1] == "float32" and GIB <= card.reserve < card.memory / 8
    assert cards["kunlun-p800"].island == 4
    ascend = cards["ascend-910b"]
    assert ascend.memory == int(60.96 * GIB) and ascend.memory - ascend.reserve < 57.1 * GIB


def test_the_cpu_is_a_platform_like_the_others():
    cpu = registry.get_platform("cpu")
    (device,) = cpu.discover()
    assert (device.id, cpu.mask, cpu.backend) == ("0", None, "gloo")
    assert cpu.free_memory(cpu.activate("0")) == pytest.approx(device.capacity, abs=GIB)
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert cpu.diagnose(caught.value).severity is Severity.MEMORY


def test_a_plug_in_joins_the_catalogue_and_is_asked_first(plug_in):
    plug_in(acme="acme_cards:Acme", nvidia="acme_cards:Acme")
    assert [each.name for each in registry.platforms()] == ["acme", "kunlun", "ascend", "nvidia", "cpu"]
    assert registry.get_platform("acme").resource == "ACME"
    assert [(each.card, each.id) for each in registry.discover()] == [(registry.catalogue()["acme-1"], "3")]


@pytest.mark.parametrize("target", ["no_such_module:Acme", "acme_cards:Missing", "acme_cards:Acme", "builtins:dict"])
def test_a_broken_plug_in_is_named_and_passed_over(plug_in, target):
    plug_in(faulty=target)
    with pytest.raises(PolystageError, match="plug-in faulty is broken"):
        registry.get_platform("faulty")
    with pytest.warns(UserWarning, match="plug-in faulty is broken"):
        assert "nvidia-t4" in registry.catalogue()


def test_a_plug_in_that_fails_to_discover_is_passed_over(plug_in):
    plug_in(blind="acme_cards:Blind")
    with pytest.warns(UserWarning, match=r"blind is broken \(OSError: no driver\)"):
        assert registry.discover() == []


def test_an_unknown_platform_is_refused_with_the_known_ones():
    with pytest.raises(PolystageError, match=r"no platform tpu\. Use one of kunlun, ascend, nvidia, cpu"):
        registry.get_platform("tpu")


def test_a_head_with_torch_npu_and_no_cann_starts(tmp_path):
    source = "raise ImportError('libhccl.so: cannot open shared object file')"
    write_distribution(tmp_path, "torch_npu", source, "torch.backends", torch_npu="torch_npu:_autoload")
    environment = {name: value for name, value in os.environ.items() if name != "TORCH_DEVICE_BACKEND_AUTOLOAD"}
    environment.update(PATH="", PYTHONPATH=os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])]))

    def run(script):
        return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)

    assert "Failed to load the backend extension: torch_npu" in run("import torch").stderr
    head = run(
        "import sys; sys.modules.update(yaml=None, psutil=None)\n"
        "from polystage.platforms import registry\n"
        "print(registry.discover(), 'ascend-910b' in registry.catalogue())\n"
        "registry.get_platform('ascend').activate('0')"
    )
    assert head.stdout == "[] True\n"
    assert "PolystageError: torch_npu does not load (libhccl.so" in head.stderr
