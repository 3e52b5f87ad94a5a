"""Finding, binding and diagnosing Ascend NPUs."""

import os
import re
from dataclasses import replace

import torch

from polystage.platforms.accelerator import LESS_MEMORY, MIB, Accelerator, CardInfo, ErrorPattern, unless_set
from polystage.platforms.ascend.kernels import KERNELS
from polystage.platforms.ascend.mc2 import BUFFER_SIZE, dispatch_config
from polystage.platforms.ascend.releases import pairing_fault
from polystage.platforms.base import Severity
from polystage.platforms.cards import Card
from polystage.platforms.kernels import Kernels
from polystage.platforms.system import labelled, release

# A chip has two rows in npu-smi's table. The second has its bus address and ends with its memory, as used / total MiB.
_CHIP = re.compile(
    r"^\| *\d+ +(?P<model>\S+) *\|.*\n"
    r"\|[ \d]+\| *[\da-fA-F]+:[\da-fA-F:.]+ *\|.*?(?P<used>\d+) */ *(?P<total>\d+) *\| *$",
    re.MULTILINE,
)
_TRACE = "Run again with ASCEND_LAUNCH_BLOCKING=1 to find the operator."
_ERRORS = (
    ErrorPattern(
        r"UCE ERROR|HBM MULTI BIT ECC ERROR|SUSPECT MEM ERROR|HCCS LINK ERROR",
        Severity.HARDWARE,
        "Leave this card out of ASCEND_RT_VISIBLE_DEVICES and check it with npu-smi info -t health.",
    ),
    # With those above, these are the states that stop torch_npu's queue. They put no blame on this card.
    ErrorPattern(
        r"SUSPECT REMOTE ERROR",
        Severity.PROCESS,
        "Another rank's card, or the link to it, failed: check the others with npu-smi info -t health.",
    ),
    ErrorPattern(
        r"HCCL OP RETRY FAILED", Severity.PROCESS, "HCCL gave up on a collective: check the links between the cards."
    ),
    ErrorPattern(r"FORCE STOP", Severity.PROCESS, "The card's work was aborted: check what else manages this card."),
    ErrorPattern(
        r"EL0004|\b207001\b", Severity.PROCESS, f"CANN had no room for an operator's workspace. {LESS_MEMORY}"
    ),
    ErrorPattern(r"NPU out of memory", Severity.MEMORY, LESS_MEMORY),
    ErrorPattern(r"\b5070(11|14|15|18|34|35)\b", Severity.PROCESS, f"An operator faulted or timed out. {_TRACE}"),
    ErrorPattern(
        r"\b10700[12]\b", Severity.PROCESS, "Check that ASCEND_RT_VISIBLE_DEVICES numbers this node's cards from 0."
    ),
    ErrorPattern(r"EJ0003|EI0019", Severity.PROCESS, "HCCL's ports are taken: stop the other job on this card."),
    ErrorPattern(r"Unsupported data type for HCCL", Severity.NONE, "HCCL lacks this type: choose another --dtype."),
    ErrorPattern(
        r"ERR02200", Severity.PROCESS, "HCCL failed: check the other ranks, HCCL_SOCKET_IFNAME and /etc/hccn.conf."
    ),
    ErrorPattern(
        r"EZ1001|\b161002\b", Severity.NONE, "An operator lacks this type or shape here: try another --dtype."
    ),
    ErrorPattern(
        r"EZ9999|\b561103\b", Severity.NONE, "Install the CANN kernels, or use the image, made for this chip."
    ),
    ErrorPattern(r"The Inner error is reported as above", Severity.PROCESS, f"The card's queue has stopped. {_TRACE}"),
)


class AscendPlatform(Accelerator):
    name = "ascend"
    device_type = "npu"
    resource = "NPU"
    mask = "ASCEND_RT_VISIBLE_DEVICES"
    backend = "hccl"
    error_patterns = _ERRORS

    def query_cards(self) -> list[CardInfo]:
        # CANN numbers the chips it can reach from 0, so the host's numbers that npu-smi prints are no use as ids.
        return [
            CardInfo(model, int(total) * MIB, (int(total) - int(used)) * MIB)
            for model, used, total in _CHIP.findall(self.system.run("npu-smi", "info"))
            if int(total)
        ]

    def masked_ids(self) -> list[str] | None:
        ids = super().masked_ids()
        return ids and sorted(set(ids), key=lambda id_: (len(id_), id_))

    def rank_environment(self) -> dict[str, str]:
        # With fixed ports, two stages could not share a card.
        ports = unless_set(HCCL_HOST_SOCKET_PORT_RANGE="auto", HCCL_NPU_SOCKET_PORT_RANGE="auto")
        planned = {BUFFER_SIZE: os.environ[BUFFER_SIZE]} if BUFFER_SIZE in os.environ else {}
        return super().rank_environment() | ports | planned

    def collective_environment(self, address: str, interface: str) -> dict[str, str]:
        own = unless_set(HCCL_SOCKET_IFNAME=f"={interface}")  # a bare name is a prefix
        if "HCCL_SOCKET_IFNAME" not in os.environ:  # an address would outrank the user's interface
            own |= unless_set(HCCL_IF_IP=address)
        return super().collective_environment(address, interface) | own

    def prepare(self) -> None:
        if ids := self.masked_ids():
            # CANN finds no card at all under a mask that does not ascend, and Ray writes them in any order.
            os.environ[self.mask] = ",".join(ids)
        self.load_extension("torch_npu")

    def activate(self, card_id: str) -> torch.device:
        device = super().activate(card_id)
        npu = self._module
        # Some chips would otherwise compile each operator again for every new shape.
        npu.set_compile_mode(jit_compile=False)
        npu.matmul.allow_hf32 = npu.conv.allow_hf32 = False  # float32 is chosen when its precision is needed
        return device

    def kernels(self, card: Card) -> Kernels:
        # The fused operators came with bfloat16, in the 910B. The 310P has others, on another layout of the cache.
        if "bfloat16" not in card.dtypes:
            return Kernels()
        return replace(KERNELS, dispatch=dispatch_config(a3=card.name == "ascend-910c"))

    def versions(self) -> dict[str, str]:
        found = {
            "torch_npu": self.system.version("torch_npu"),
            "CANN": self._cann(),
            "Ascend driver": labelled(self.system.read("/usr/local/Ascend/driver/version.info"), "Version"),
        }
        return {name: version for name, version in found.items() if version}

    def mismatches(self) -> list[str]:
        found = super().mismatches()
        extension, own, cann = self.system.version("torch_npu"), self.system.version("torch"), self._cann()
        wanted = ".".join(map(str, release(own)))
        if self.query_cards():
            if not extension:
                found.append(f"This node has Ascend cards but no torch_npu. Install torch-npu=={wanted}.*.")
            if not cann and "ASCEND_HOME_PATH" not in os.environ:
                found.append("CANN was not found. Install it, and source its set_env.sh before starting Ray.")
        elif self.system.files("/dev/davinci[0-9]*"):
            found.append("This node has Ascend devices, but npu-smi lists none. Put it and the driver on the paths.")
        if not extension:
            return found
        if release(extension) != release(own):
            found.append(f"torch_npu {extension} does not work with torch {own}. Install torch-npu=={wanted}.*.")
        if self.system.cuda_build():
            found.append(f"torch_npu does not work beside a CUDA build of torch. Install the CPU build of {wanted}.")
        if fault := pairing_fault(extension, cann):
            found.append(fault)
        return found

    def _cann(self) -> str:
        home = os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest")
        return labelled(self.system.read(f"{home}/*-linux/ascend_*_install.info"), "version")
