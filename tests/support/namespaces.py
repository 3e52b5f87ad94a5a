"""Two hosts on this machine: network namespaces joined by one link, with no route to anywhere else."""

import contextlib
import os
import shutil
import subprocess
from typing import NamedTuple

import pytest


class Host(NamedTuple):
    namespace: str
    ip: str

    @property
    def within(self):
        return ["ip", "netns", "exec", self.namespace]

    def link(self, state):
        ip("-n", self.namespace, "link", "set", "fabric", state)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def two_hosts():
    hosts = [Host(f"polystage-{os.getpid()}-{number}", f"10.213.0.{number}") for number in (1, 2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            if (
                not shutil.which("ip")
                or subprocess.run(["ip", "netns", "add", host.namespace], capture_output=True).returncode
            ):
                pytest.skip("making network namespaces needs root and iproute2")
            stack.callback(ip, "netns", "delete", host.namespace)
        first, second = (host.namespace for host in hosts)
        ip("link", "add", "fabric", "netns", first, "type", "veth", "peer", "name", "fabric", "netns", second)
        for host in hosts:
            ip("-n", host.namespace, "address", "add", f"{host.ip}/24", "dev", "fabric")
            ip("-n", host.namespace, "link", "set", "lo", "up")
            host.link("up")
        yield hosts
