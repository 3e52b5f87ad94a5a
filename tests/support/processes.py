"""Real processes for the tests: the command line, a server, and Ray clusters. Each is ended by its own ids."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from polystage.actors.ray_env.runtime import private_environment
from polystage.platforms import ports

BIN = Path(sys.executable).parent


def until(condition, what, timeout=180):
    """The condition's value, once it is true."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def free_port():
    return ports.free_port("127.0.0.1", 0)


def clean_environment(extra=None):
    return {key: value for key, value in os.environ.items() if not key.startswith("RAY_")} | (extra or {})


def polystage(*arguments, env=None, cwd=None, within=()):
    command = [*within, BIN / "polystage", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment(env), cwd=cwd, timeout=400)


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


class Tree:
    """A process in a session of its own, with its output in a file."""

    def __init__(self, command, env):
        self._log = tempfile.NamedTemporaryFile("w+", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=env,
            start_new_session=True,
        )
        self._root = psutil.Process(self.process.pid)
        self._seen = {self._root}

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def members(self):
        """It and every descendant seen so far."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(self._root.children(recursive=True))
        return list(self._seen)

    def processes(self, kind):
        """Ray's actors of a class, oldest first."""
        found = []
        for each in alive(self.members()):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [each] * "".join(each.cmdline()[:1]).startswith(f"ray::{kind}")
        return sorted(found, key=psutil.Process.create_time)

    def listening(self):
        """The addresses of every socket that takes connections or datagrams."""
        found = set()
        for process in alive(self.members()):
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets = (each for each in process.net_connections() if each.status in ("LISTEN", "NONE"))
                found |= {(each.laddr.ip.removeprefix("::ffff:"), each.laddr.port) for each in sockets}
        return found

    def expect(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"ended without printing {pattern}:\n{self.output}"
            return match

        return until(found, pattern, timeout=400)

    def interrupt(self):
        """Ctrl-C, as a terminal sends it. Returns the exit status."""
        self.members()
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(timeout=120)

    def kill(self):
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()


class Endpoint:
    """A server, however it was started."""

    def at(self, url, key=None):
        self.url = url
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.http.headers.update({"Authorization": f"Bearer {key}"} if key else {})
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "unused", max_retries=0, http_client=direct)
        return self

    def plan(self, model=None):
        return next(each for each in self.http.get("/v1/cluster").json()["models"] if model in (None, each["model"]))

    def stage(self, name="language", model=None):
        return next(each for each in self.plan(model)["stages"] if each["name"] == name)

    def ranks(self, stage="language", model=None):
        return self.stage(stage, model)["ranks"]

    def metrics(self):
        """Every sample."""
        return [
            each for family in text_string_to_metric_families(self.http.get("/metrics").text) for each in family.samples
        ]

    def metric(self, name, **labels):
        return sum(each.value for each in self.metrics() if each.name == name and labels.items() <= each.labels.items())

    def complete(self, prompt, count, **fields):
        """Greedy tokens, unless ``fields`` say otherwise."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = self.http.post("/v1/completions", json=body | fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["token_ids"]

    def health(self):
        reply = self.http.get("/health")
        assert (reply.status_code == 200) == (reply.json()["status"] in ("ready", "degraded"))
        return reply.json()

    def settle(self):
        """Wait until every replica is ready. Returns how often each rank has restarted."""
        until(lambda: {r["state"] for s in self.plan()["stages"] for r in s["replicas"]} == {"ready"}, "every replica")
        return [rank["restarts"] for rank in self.ranks()]

    def load(self):
        return self.stage()["replicas"][0]


class Served(Tree, Endpoint):
    """``polystage serve`` on a free port."""

    def __init__(self, model, *arguments, env=None, within=()):
        command = [*within, BIN / "polystage", "serve", model, "--port", 0, *arguments]
        super().__init__(command, clean_environment(env))

    def ready(self, key=None):
        self.model, url = self.expect(r"Serving (.+) at (http://\S+)/v1,[\s\S]*\ncurl .*\n").groups()
        return self.at(url, key)


class Cluster(contextlib.ExitStack):
    """A Ray cluster with token authentication on and no way out of this machine."""

    def __init__(self):
        super().__init__()
        self._home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)))
        self.address = None
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self.nodes = {}

    def add_node(self, name, env=None, within=(), ip="127.0.0.1", **settings):
        """The first one is the head. ``within`` is a command to run it under, and ``settings`` are Ray's."""
        if self.address is None:
            port = free_port()
            self.address, settings = f"{ip}:{port}", settings | {"gcs_server_port": port, "temp_dir": str(self._home)}
        else:
            settings["gcs_address"] = self.address
        settings |= {"node_name": name, "node_ip_address": ip}
        caches = {
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        }
        quick = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0", "RAY_worker_niceness": "0"}
        self.private = caches | quick | private_environment(self._home) | self.env
        environment = clean_environment(self.private | (env or {}))
        command = [*within, sys.executable, Path(__file__).with_name("ray_node.py"), json.dumps(settings)]
        self.nodes[name] = node = self.enter_context(Tree(command, environment))
        node.expect("The node is up")
        return node
