"""Launching from the command line and from Python, on an embedded Ray and on a cluster."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.engines import prompt
from tests.support.processes import Cluster, Served, alive, clean_environment, polystage, until
from tests.support.tiny import SMOL, edit_json, expected_text, greedy, reference


def refusal(*arguments, env=None):
    result = polystage(*arguments, env=env)
    lines = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    assert result.returncode == 1 and result.stdout == "" and len(lines) <= 4, result.stderr
    assert lines[0].startswith("polystage: ")
    return "\n".join(lines)


def test_help_imports_nothing_heavy():
    result = polystage("serve", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--max-model-len" in result.stdout and "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "numpy", "numba", "fastapi", "aiohttp"}


def test_planning_a_hub_model_reads_its_headers_and_downloads_no_weights(tmp_path):
    result = polystage("plan", SMOL, "--fleet", "1xnvidia-a100", "--json", env={"HF_HOME": str(tmp_path)})
    plan = json.loads(result.stdout)
    assert plan["stages"][0]["ranks"][0]["weights"] == 2 * 134_515_008 and "no weights here" not in plan["notes"][0]
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in refusal("serve", tiny("llama"), "--port", port)


def test_a_truncated_shard(editable):
    shard = editable() / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    assert "model.safetensors is truncated" in refusal("serve", shard.parent, "--port", 0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dtype", "int8"], "--dtype int8 is unknown"),
        (["--max-num-seqs", 0], "--max-num-seqs must be"),
        (["--max-model-len", 300], "--max-model-len 256"),
        (["--temperature", -1], "temperature"),
        (["-o", "/no/such/folder/answer.txt"], "Cannot write"),
    ],
)
def test_bad_flags(tiny, flags, words):
    assert words in refusal("run", tiny("llama"), "hi", *flags)


def test_ctrl_c_during_start_up_leaves_no_process(tiny):
    with Served(tiny("llama")) as server:
        server.expect("starting Ray Serve")
        assert server.interrupt() == 130, server.output
        assert len(server.members()) > 3 and alive(server.members()) == []
        assert "Traceback" not in server.output


@pytest.mark.drill
def test_the_python_api_serves_then_runs_and_leaves_nothing(tiny):
    script = """
import json, sys, openai, psutil, polystage
with polystage.serve(sys.argv[1], port=0, served_model_name="tiny", max_model_len=64, quiet=True) as server:
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="unused")
    messages = [{"role": "user", "content": "hi"}]
    reply = client.chat.completions.create(model=server.model, messages=messages, temperature=0, max_tokens=9)
again = polystage.run(sys.argv[1], "hi", temperature=0, max_tokens=9, quiet=True)
print(json.dumps([reply.model, reply.choices[0].message.content, again, len(psutil.Process().children())]))
"""
    command = [sys.executable, "-X", "faulthandler", "-c", script, tiny("llama")]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    expected = expected_text(tiny("llama"), "hi", 9)
    printed = json.dumps(["tiny", expected, expected, 0]) + "\n"
    report = f"exit status {result.returncode}\nstdout:\n{result.stdout}\nstderr:\n{result.stderr}"
    assert (result.returncode, result.stdout, result.stderr) == (0, printed, ""), report


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as made:
        made.add_node("head", num_cpus=2)
        yield made


@pytest.mark.drill
def test_serve_and_run_share_a_cluster_and_leave_it_as_it_was(tiny, editable, cluster, tmp_path):
    folder = editable("qwen3")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=2.0, top_k=1, eos_token_id=[257, 258])
    flags = ["--address", cluster.address, "--dtype", "bfloat16", "--no-warm-spares"]
    with Served(folder, *flags, "--host", "0.0.0.0", "--state-dir", tmp_path / "state", env=cluster.env) as server:
        body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}

        def content(**fields):
            return server.http.post("/v1/chat/completions", json=body | fields).json()["choices"][0]["message"][
                "content"
            ]

        # Beyond loopback it makes a key, and its curl line has that key.
        assert server.ready().http.get("/v1/models").status_code == 401
        key = Path(server.expect(r"need the API key in (\S+), ")[1])
        assert key.parent == tmp_path / "state" and f"$(cat {key})" in server.output
        assert key.read_text().strip() not in server.output
        server.at(server.url, key.read_text().strip())
        # The model's own top_k of 1 applies until a request says otherwise.
        assert content() == expected_text(folder, "hi", 9) != content(top_k=0, seed=1)
        assert "float32" in server.output and server.plan()["stages"][0]["dtype"] == "float32"
        rank = psutil.Process(server.plan()["stages"][0]["ranks"][0]["pid"])
        assert rank in cluster.nodes["head"].members()

        env = cluster.env | {"RAY_ADDRESS": cluster.address}
        result = polystage(
            "run", tiny("llama"), "hi", "--temperature", 0, "--max-tokens", 9, "-o", tmp_path / "a", env=env
        )
        assert result.returncode == 0, result.stderr
        assert (tmp_path / "a").read_bytes().decode() == expected_text(tiny("llama"), "hi", 9) + "\n"
        assert "already answers at /" in refusal("serve", folder, "--port", 0, env=env)
        assert server.http.get("/health").status_code == 200

        # A second server has a path of its own. When its supervisor goes for good, so does its rank, and only that.
        beside = ["--host", "0.0.0.0", "--no-api-key", "--route-prefix", "/team/b", "--api-server-count", 1]
        with Served(tiny("llama"), *beside, "--no-warm-spares", env=env) as second:
            assert second.ready().url == f"{server.url}/team/b" and second.health() == {"status": "ready"}
            assert second.complete(prompt(10), 5) == greedy(reference(tiny("llama")), prompt(10), 5)
            assert "polystage-serve or polystage-serve-team-b" in refusal("apply", folder, env=env)
            its_rank = psutil.Process(second.ranks()[0]["pid"])
            second.process.send_signal(signal.SIGSTOP)  # or it would tidy up itself
            kill = "import ray; ray.init(); ray.kill(ray.get_actor('supervisor:polystage-serve-team-b', 'polystage'))"
            subprocess.run([sys.executable, "-c", kill], env=clean_environment(cluster.private | env), check=True)
            until(lambda: not alive([its_rank]), "the rank to find itself alone")
            second.process.send_signal(signal.SIGCONT)
            assert second.process.wait(120) == 1 and "supervisor has stopped" in second.output
        assert content() == expected_text(folder, "hi", 9)

        assert server.interrupt() == 0
        rank.wait(timeout=30)
        until(lambda: not any(map(cluster.nodes["head"].processes, ("Supervisor", "ServeReplica"))), "the rest to go")
        assert cluster.nodes["head"].process.poll() is None


@pytest.mark.drill
def test_a_cluster_refuses_the_wrong_token(tiny, cluster):
    env = cluster.env | {"RAY_AUTH_TOKEN": "not the token"}
    assert "RAY_AUTH_TOKEN" in refusal("run", tiny("llama"), "hi", "--address", cluster.address, env=env)
