"""Choosing the port that a server will listen on once Ray has started."""

from pathlib import Path

import pytest

from polystage.platforms import ports


def test_any_port_is_one_that_the_system_will_not_hand_out_meanwhile():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    if first < 32_768:
        pytest.skip("this system hands out more ports than Linux does by default")
    assert not any(first <= ports.free_port("127.0.0.1", 0) <= last for _ in range(20))
