"""Ray's private API is used in one file, so that an upgrade of Ray has one file to check."""

import ast
import subprocess
import sys

import pytest

from tests.test_packaging import FOLDERS, ROOT

SOURCES = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")] + [ROOT / "polystage/__init__.py"]


def imports(tree):
    """The name that each import binds, and the dotted path that it imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name.partition(".")[0], each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def is_private(name):
    return name == "experimental" or (name.startswith("_") and not name.endswith("__"))


def private_uses(source):
    tree = ast.parse(source)
    from_ray = [(name, path) for name, path in imports(tree) if path.partition(".")[0] == "ray"]
    names = {name for name, _ in from_ray}

    def is_rays(node):
        while isinstance(node, ast.Attribute | ast.Call):
            node = node.value if isinstance(node, ast.Attribute) else node.func
        return isinstance(node, ast.Name) and node.id in names

    found = [path for _, path in from_ray if any(map(is_private, path.split(".")))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and is_rays(node):
            found.append(node.attr)
        elif isinstance(node, ast.Call) and is_rays(node):
            found += [each.arg for each in node.keywords if each.arg and is_private(each.arg)]
        elif isinstance(node, ast.Constant) and str(node.value).startswith("ray."):
            found += filter(is_private, node.value.split("."))
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray.experimental import internal_kv",
        "from ray.serve.context import _disconnect as leave",
        "import ray as r; r._raylet",
        "import ray; ray.get_actor('a')._actor_id",
        "from ray import serve; serve.delete('a', _blocking=False)",
        "resolve_name('ray._private.worker')",
    ],
)
def test_each_kind_of_private_use_is_found(source):
    assert private_uses(source)


def test_one_file_uses_rays_private_api():
    uses = {str(path.relative_to(ROOT)): found for path in SOURCES if (found := private_uses(path.read_text()))}
    assert list(uses) == ["actors/ray_env/internals.py"], uses


def test_no_source_file_imports_unittest():
    imported = ((path, name) for path in SOURCES for _, name in imports(ast.parse(path.read_text())))
    assert [path for path, name in imported if name.partition(".")[0] == "unittest"] == []


def test_importing_it_imports_neither_serve_nor_torch():
    script = "import sys, polystage.actors.ray_env.internals; print(sys.modules.keys() & {'ray.serve', 'torch'})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
