"""Rendering the Helm chart."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"


def helm(values, *settings):
    if not shutil.which("helm"):
        pytest.skip("needs helm")
    command = ["helm", "template", "demo", DEPLOY / "chart", "-f", values, *(f"--set={each}" for each in settings)]
    return subprocess.run(command, capture_output=True, text=True)


def render(values, *settings):
    """The last object of each kind."""
    done = helm(values, *settings)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}
