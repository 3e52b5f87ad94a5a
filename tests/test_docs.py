"""The links, source paths and command-line flags in the docs are real."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from polystage.cluster.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^ *```.*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
SOURCE_FOLDERS = "actors|benchmarks|cluster|deploy|docs|engine|models|placement|platforms|polystage|tests|\\.ci"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_resolve(page):
    def resolves(link: str) -> bool:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


@each_page
def test_source_paths_exist(page):
    paths = re.findall(rf"`((?:{SOURCE_FOLDERS})/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_commands_accept_their_flags(page):
    commands = typer.main.get_command(app).commands
    code = "\n".join(CODE_BLOCK.findall(page.read_text(encoding="utf-8"))).replace("\\\n", " ")
    # At the start of a line, after a prompt or variables, or after the "--" of a command that runs another.
    for name, arguments in re.findall(
        r"(?:^ *(?:\$ )?(?:\w+=\S* )*| -- )polystage (\w+)([^|&;\n]*)", code, re.MULTILINE
    ):
        accepted = {"--help"} | {flag for each in commands[name].params for flag in (*each.opts, *each.secondary_opts)}
        used = {word.partition("=")[0] for word in shlex.split(arguments, comments=True) if re.match(r"--?[a-z]", word)}
        assert used - accepted == set(), f"polystage {name}{arguments}"
