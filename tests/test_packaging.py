import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import polystage

ROOT = Path(__file__).parent.parent
FOLDERS = ["cluster", "actors", "placement", "engine", "models", "platforms"]


def test_the_wheel_holds_every_source_and_data_file(tmp_path):
    tree = tmp_path / "tree"
    shutil.copytree(
        ROOT, tree, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    )
    files = [path for folder in FOLDERS for path in (tree / folder).rglob("*") if path.is_file()]
    expected = {f"polystage/{path.relative_to(tree)}" for path in files} | {
        "polystage/__init__.py",
        "polystage/py.typed",
    }
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", tree], check=True, capture_output=True)
    (wheel,) = (tree / "dist").iterdir()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_the_docs_list_the_public_python_api():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in polystage.__all__ if f"polystage.{name}" not in page] == []


def test_the_engine_needs_only_torch_and_numpy():
    blocked = ["ray", "numba", "fastapi", "pydantic", "msgpack", "psutil", "yaml", "rich", "typer"]
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    script += "import polystage.engine.token_engine, polystage.models.registry, polystage.platforms.selfcheck"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
