import pytest

from polystage.cluster.cli.doctor import CheckedNode, DoctorReport, check_nodes
from tests.support.faults import with_faults
from tests.support.processes import polystage


@pytest.mark.drill
def test_a_simulated_fleet_passes_and_says_that_it_is_simulated(tmp_path):
    result = polystage("doctor", "--simulate", "2xascend-910b", "-o", tmp_path / "report.md")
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


def test_a_kernel_that_crashes_or_is_wrong_is_named_and_the_rest_are_still_checked(tmp_path):
    result = polystage("doctor", env=with_faults(tmp_path, kernels=True), cwd=tmp_path)
    assert result.returncode == 1
    assert "**Kernel rms_norm on the CPU: FAILED**, died of SIGSEGV" in result.stdout
    assert "**Kernel rotate on the CPU: FAILED**, in float32 it differs from its reference" in result.stdout
    assert "Kernel sample on the CPU: ok" in result.stdout and "2 problems found." in result.stdout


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
