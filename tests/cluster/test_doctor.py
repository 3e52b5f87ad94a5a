import re

import pytest

from polystage.cluster.cli.doctor import CheckedNode, DoctorReport, check_nodes, plans_to_check, run_check
from polystage.cluster.cli.redaction import redacted
from polystage.placement.options import Options
from tests.support.faults import with_faults
from tests.support.processes import polystage


@pytest.mark.drill
def test_a_simulated_fleet_passes_and_says_that_it_is_simulated(tiny, tmp_path):
    model = tiny("llama"), "--max-model-len", 64, "--max-num-seqs", 2
    result = polystage("doctor", *model, "--simulate", "2xascend-910b", "-o", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert result.returncode == 0, report
    for words in (
        "The cards are simulated",
        "card 1 (ascend-910b): 61.0 GiB of 61.0 GiB free",
        "Kernel pages on card 0 (ascend-910b): ok",
        "Collectives among 2 ascend ranks: ok",
        "No problems found.",
    ):
        assert words in report
    about_the_model = report.partition("## Model")[2]
    assert "not fused on ascend-910b" in about_the_model and "Kernel route" not in about_the_model
    assert re.search(r"Kernel matrix on card 0 \(ascend-910b\): ok \([\d.]+ ms, reference [\d.]+ ms\)", about_the_model)


@pytest.mark.drill
def test_a_kernel_that_crashes_or_is_wrong_is_named_and_the_rest_are_still_checked(tmp_path):
    result = polystage("doctor", env=with_faults(tmp_path, kernels=True), cwd=tmp_path)
    assert result.returncode == 1
    assert "**Kernel rms_norm on the CPU: FAILED**, died of SIGSEGV" in result.stdout
    assert "**Kernel rotate on the CPU: FAILED**, in float32 it differs from its reference" in result.stdout
    assert "Kernel sample on the CPU: ok" in result.stdout and "2 problems found." in result.stdout
    assert re.search(r"Kernel matrix on the CPU: ok \([\d.]+ ms, reference [\d.]+ ms\)", result.stdout)


def test_nodes_that_disagree_or_do_not_start():
    def node(name, python):
        facts = {"system": "Linux", "variables": {}, "devices": [], "mismatches": ["torch_npu needs another torch."]}
        facts["versions"] = {"python": python, "ray": "2", "polystage": "1"}
        return CheckedNode(
            name, "127.0.0.1", lambda job: ([facts], None) if python else ([], "ImportError: libhccl.so")
        )

    report = DoctorReport(lambda line: None)
    check_nodes([node("a", "3.10.1"), node("b", "3.11.2"), node("c", None)], report)
    text = "\n".join(report.lines)
    assert "a has 3.10.1, b has 3.11.2" in text and "libhccl.so" in text and "needs another torch" in text
    assert report.problems == 4


def test_an_address_that_the_node_lacks_is_named_without_another_commands_flags():
    _, failure = CheckedNode("local", "192.0.2.1").check("describe")
    assert "192.0.2.1" in failure and "--host" not in failure


PLANTED = {
    "POLYSTAGE_API_KEY": "planted-key\n",
    "HCCL_ACCESS_TOKEN": "planted-token",
    "https_proxy": "http://me:planted%40proxy@127.0.0.1:9",
    "ALL_PROXY": "me:planted/raw@127.0.0.1:9",
    "NCCL_PLUGIN_URL": "https://me:planted-login@localhost/plugin",
}


def test_a_nodes_secrets_do_not_leave_it(tmp_path, monkeypatch):
    """Only that node can know them, so the process that writes the report must not be what removes them."""
    error = "refused planted-key and planted@proxy, planted/raw too"
    for name, value in (PLANTED | with_faults(tmp_path, kernel_error=error) | {"NCCL_DEBUG": "INFO"}).items():
        monkeypatch.setenv(name, value)
    results = [run_check({"check": "describe", "address": "127.0.0.1"})]
    job = {"check": "kernels", "simulated": [], "kernels": ["gate"], "device": results[0][0][0]["devices"][-1]}
    results.append(run_check(job))
    assert "planted" not in str(results) and "refused *** and ***, *** too" in results[1][0][0]["fault"]
    assert results[0][0][0]["variables"].items() >= {"NCCL_DEBUG": "INFO", "HCCL_ACCESS_TOKEN": "***"}.items()


def test_a_model_that_cannot_be_planned_is_a_problem_and_its_error_is_redacted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted-token")
    (folder := tmp_path / "planted-token").mkdir()
    report = DoctorReport(lambda line: None)
    check_nodes([], report, plans_to_check(str(folder), Options(), None))
    assert report.problems == 1 and "has no config.json" in report.lines[-2] and "planted" not in str(report.lines)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("via http://me:p@ss@localhost:3128/x", "via http://***@localhost:3128/x"),
        ("{'Authorization': 'Bearer abc.def-123'}", "{'Authorization': 'Bearer ***'}"),
        ("GET /f?access_token=abc&X-Amz-Signature=9f&n=2", "GET /f?access_token=***&X-Amz-Signature=***&n=2"),
        ('{"api_key": "abc"} hf_' + "a" * 34, '{"api_key": "***"} ***'),
        ("max_tokens=4096 in mode token, hf_hub_download failed", None),
    ],
)
def test_secrets_are_known_by_their_spelling_too(monkeypatch, text, shown):
    for name, value in {"RAY_AUTH_MODE": "token", "MAX_TOKENS": "4096", "DISABLE_IMPLICIT_TOKEN": "1"}.items():
        monkeypatch.setenv(name, value)
    assert redacted(text) == (shown or text)
