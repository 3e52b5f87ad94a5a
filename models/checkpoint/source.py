"""Where a model's files are: a folder, or a repository on the hub and its cached copy."""

import fnmatch
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from polystage.platforms.errors import PolystageError

PROMPT_ENCODERS = "encoding/encoding_dsv*.py"  # DeepSeek's, which are read and never run
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.yaml", PROMPT_ENCODERS]
_WEIGHT_FILES = ["*.safetensors", "*pytorch_model*.bin", "*.pth"]
_OTHER_RUNTIMES = ["onnx/*", "original/*", "coreml/*", "openvino/*", "runs/*"]
_TRAINERS = ["optimizer*", "rng_state*", "trainer_state.json"]
_TEMPLATES = "additional_chat_templates"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or an absolute path; with ``revision``, enough to open the same files on another node
    revision: str | None  # the commit of a hub repository, None for a folder
    folder: Path
    subfolder: str = ""  # the way from the model's root to ``folder``, with a closing slash
    trusted: bool = False  # code among its files may be run
    overrides: str = ""  # a JSON object that is merged into the config.json at its root

    @classmethod
    def open(cls, name: str, revision: str | None = None, trusted: bool = False) -> "Source":
        """Find a model, and fetch its configs and tokenizer but none of its weights."""
        path, wanted = Path(name).expanduser(), _SMALL_FILES + ["*.py"] * trusted
        if path.is_dir():
            return cls(str(path.resolve()), None, path.resolve(), trusted=trusted)._without_dangling_links()
        if path.exists():
            raise PolystageError(f"{name} is a file. Give the folder that holds config.json and the weights.")
        if not _HUB_ID.fullmatch(name):
            raise PolystageError(f"There is no folder {name}. Give a model's folder, or a hub id such as owner/name.")
        with _hub(name), _quietly():
            folder = Path(_snapshot(name, revision, wanted))
        return cls(name, folder.name, folder, trusted=trusted)._without_dangling_links()

    def within(self, name: str) -> "Source":
        """One of its subfolders, as a source of its own. The subfolder need not exist."""
        return replace(self, folder=self.folder / name, subfolder=f"{self.subfolder}{name}/")._without_dangling_links()

    def _without_dangling_links(self) -> "Source":
        """Every reader would take one for an absent file, and many files are optional."""
        # Weights that the hub's cache has lost are downloaded again.
        patterns = _SMALL_FILES + ["*.py"] * self.trusted + _WEIGHT_FILES * (not self.revision)
        if links := _dangling_links(self.folder, patterns, nested=False):
            more = f", like {len(links) - 1} more" if len(links) > 1 else ""
            raise PolystageError(
                f"{links[0]} is a link to {links[0].readlink()}, which is missing or unreadable{more}. Download the "
                "model again, or copy it with cp -rL, which follows links. If it is no part of the model, delete it."
            )
        return self

    def yaml(self, name: str) -> dict[str, Any] | None:
        """A file that holds one YAML mapping, or None if there is no such file."""
        import yaml  # text models must load without it

        class Loader(yaml.SafeLoader):
            """Takes 1e-5 for a number, as the programs that these files were written for do."""

        Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[\d.]+[eE][-+]?\d+$"), "0123456789")
        path = self.folder / name
        try:
            content = yaml.load(path.read_bytes(), Loader)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, yaml.YAMLError) as error:
            cause = str(error).partition("\n")[0]
            raise PolystageError(
                f"{path} cannot be read as YAML ({cause}). Restore it from the model's source."
            ) from None
        if not isinstance(content, dict):
            raise PolystageError(f"{path} is not a YAML mapping. Restore it from the model's source.")
        return content

    def json(self, name: str) -> dict[str, Any] | None:
        """A file that holds one JSON object, or None if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise PolystageError(
                f"{path} cannot be read as JSON ({error}). Restore it from the model's source."
            ) from None
        if not isinstance(content, dict):
            raise PolystageError(f"{path} is not a JSON object. Restore it from the model's source.")
        if self.overrides and self.subfolder + name == "config.json":
            from polystage.models.config_overrides import overridden  # a tokenizer must load without torch

            return overridden(content, json.loads(self.overrides))
        return content

    def has(self, name: str) -> bool:
        """Whether the model has such a file, here or on the hub."""
        if (self.folder / name).exists():
            return True
        with _hub(self.name):
            return bool(self.revision) and hub.file_exists(self.name, self.subfolder + name, revision=self.revision)

    def fetch(self, names: list[str]) -> None:
        """Download those of these files that are not here yet, showing progress. A folder has nothing to download."""
        missing = [self.subfolder + name for name in names if not (self.folder / name).exists()]
        if self.revision and missing:
            with _hub(self.name):
                hub.snapshot_download(self.name, revision=self.revision, allow_patterns=missing)

    def remote_header(self, name: str) -> dict[str, Any] | None:
        """The tensor table of a safetensors file that is still on the hub, or None if the hub has no such file."""
        with _hub(self.name):
            try:
                found = hub.parse_safetensors_file_metadata(self.name, self.subfolder + name, revision=self.revision)
            except hub_errors.EntryNotFoundError:
                return None
        return {key: vars(info) for key, info in found.tensors.items()}


def _dangling_links(folder: Path, patterns: list[str], nested: bool) -> list[Path]:
    """Links to nothing, in place of the folder, its templates or a file that matches. ``nested`` adds subfolders'."""

    def matches(path: Path, patterns: list[str]) -> bool:
        return any(fnmatch.fnmatch(path.relative_to(folder).as_posix(), each) for each in patterns)

    files = (*folder.glob("[!.]*"), *folder.glob("[!.]*/*" if nested else f"{_TEMPLATES}/*"))
    read = (each for each in files if matches(each, patterns) and not matches(each, _OTHER_RUNTIMES + _TRAINERS))
    return sorted(
        path for path in (folder, folder / _TEMPLATES, *read) if path.is_symlink() and not os.access(path, os.R_OK)
    )


def _snapshot(name: str, revision: str | None, wanted: list[str]) -> str:
    def download(revision: str | None, offline: bool = False) -> Any:
        patterns: dict[str, Any] = {"allow_patterns": wanted, "ignore_patterns": _OTHER_RUNTIMES}
        return hub.snapshot_download(name, revision=revision, local_files_only=offline, **patterns)

    # A commit never changes, so a node that has it need not ask the hub. Its code may not have been fetched before.
    if revision and wanted == _SMALL_FILES and re.fullmatch(r"[0-9a-f]{40}", revision):
        with suppress(hub_errors.LocalEntryNotFoundError):
            if not _dangling_links(Path(folder := download(revision, offline=True)), wanted, nested=True):
                return folder
    try:
        return download(revision)
    except hub_errors.EntryNotFoundError as error:
        if getattr(getattr(error.__cause__ or error, "response", None), "status_code", None) != 404:
            raise
        # A mirror can name a branch's newest commit before it has it. The branch's files say which one it has.
        for file in fnmatch.filter(hub.list_repo_files(name, revision=revision), "*.json"):
            fetched = Path(hub.hf_hub_download(name, file, revision=revision))
            return download(fetched.parents[file.count("/")].name)
        raise


@contextmanager
def _quietly() -> Iterator[None]:
    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextmanager
def _hub(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise PolystageError(f"{name} is gated. Accept its licence on the hub, then set HF_TOKEN.") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        message = f"{name} is neither a folder nor a model on the hub. Check the name; a private model needs HF_TOKEN."
        raise PolystageError(message) from None
    except hub_errors.RevisionNotFoundError:
        raise PolystageError(f"{name} has no such revision. Check --revision.") from None
    except Exception as error:  # each release of the hub's client raises its own HTTP library's errors
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        message = f"{name} is not a folder, and the hub did not supply it ({cause}). Check the name and the connection."
        raise PolystageError(message) from None
