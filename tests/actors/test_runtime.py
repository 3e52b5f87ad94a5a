"""An embedded Ray, seen from a second process and after it has stopped."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import clean_environment

OWNER = """
import gc, json, os, subprocess, sys, psutil, ray
from ray import serve
from ray.serve._private.long_poll import LongPollClient
from polystage.actors.ray_env import internals, runtime
from polystage.placement.fleet import this_node

def shutdown(real=ray.shutdown):
    polling.extend(each.is_running for each in gc.get_objects() if type(each) is LongPollClient)
    real()

polling, ray.shutdown = [], shutdown
with runtime.embedded([this_node()]) as embedded:
    internals.kv_put("greeting", b"hello")
    joiner = [sys.executable, "-c", sys.argv[1], *embedded]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    joined = json.loads(subprocess.check_output(joiner, env=environment))
    serve.start(proxy_location="Disabled")
    assert serve.run(serve.deployment(name="one")(lambda: 1).bind(), route_prefix=None).remote().result() == 1
left = [each for each in os.environ if each.startswith("RAY_AUTH")]
left += [each.name() for each in psutil.Process().children()]
print(json.dumps({"polling": polling, "left": left} | joined))
"""
JOINER = """
import json, sys, psutil
from polystage.actors.ray_env import internals, runtime
from polystage.platforms.errors import PolystageError

address, token = sys.argv[1:]
try:
    with runtime.connected(address, "not the token"):
        refusal = None
except PolystageError as error:
    refusal = str(error)
with runtime.connected(address, token):
    ends = [end for each in psutil.Process().net_connections() for end in (each.laddr, each.raddr) if end]
    hosts = sorted({end.ip.removeprefix("::ffff:") for end in ends})
    print(json.dumps({"refusal": refusal, "read": internals.kv_get("greeting").decode(), "hosts": hosts}))
"""


@pytest.fixture(scope="module")
def seen():
    command = [sys.executable, "-c", OWNER, JOINER]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


@pytest.mark.drill
def test_another_process_joins_with_the_token_over_loopback(seen):
    assert seen["refusal"].startswith("Could not join the Ray cluster at 127.0.0.1:")
    assert (seen["read"], seen["hosts"]) == ("hello", ["127.0.0.1"])


@pytest.mark.drill
def test_serve_has_stopped_polling_when_ray_shuts_down(seen):
    """A poll that met the shutdown would start Ray again."""
    assert set(seen["polling"]) == {False}


@pytest.mark.drill
def test_it_leaves_no_process_and_no_token(seen):
    assert seen["left"] == []
