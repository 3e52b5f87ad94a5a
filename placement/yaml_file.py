"""Reading a YAML file that a person wrote. Each mistake is reported with its line, and a typo with the nearest name."""

import difflib
import json
import re
import typing
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from polystage.platforms.errors import PolystageError

_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_REMEDIES = {"\t": "Indent with spaces.", "`": "Remove the code fence."}  # by the character that was met


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests what was meant."""
    names = list(known)
    close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    return f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(names)}."


@dataclass(frozen=True)
class Value:
    """A place in a file. Scalars are read from their text, so ``no`` stays a name and ``010`` is ten."""

    node: yaml.Node
    path: Path | str
    key: str
    label: yaml.Node | None = None  # its key, which may be on the line above

    @classmethod
    def read(cls, path: Path) -> "Value":
        try:
            data = path.read_bytes()
            text = data.decode(yaml.reader.Reader(data).encoding).lstrip("\ufeff")
            # Text pasted from a web page has these in place of spaces.
            root = yaml.compose(text.replace("\xa0", " "), yaml.SafeLoader)
        except OSError as error:
            raise PolystageError(f"Cannot read {path}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            remedies = (remedy for found, remedy in _REMEDIES.items() if repr(found) in str(error.problem))
            remedy = next(remedies, "Check its indentation and colons.")
            raise PolystageError(f"{path}, line {line}: this is not YAML ({error.problem}). {remedy}") from None
        except (yaml.YAMLError, UnicodeError):
            raise PolystageError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None
        if root is None:
            raise PolystageError(f"{path} is empty. It should begin with version: 1.")
        return cls(root, path, "the file")

    @classmethod
    def of(cls, value: Any, name: str) -> "Value":
        """What was read from YAML by someone else."""
        return cls(yaml.representer.SafeRepresenter(sort_keys=False).represent_data(value), name, name)

    @property
    def line(self) -> str:
        mark = (self.label or self.node).start_mark
        return f"{self.path}, line {mark.line + 1}" if mark else str(self.path)

    def refuse(self, why: str) -> PolystageError:
        return PolystageError(f"{self.line}: {why}")

    def versioned(self, latest: int, key: str) -> tuple[int, "Value"]:
        """A file's version, and the one key that it has beside that."""
        top = self.mapping(["version", key])
        if (version := top["version"].count()) > latest:
            known = " or ".join(str(each) for each in range(1, latest + 1))
            raise top["version"].refuse(f"this release reads version {known} only. Upgrade polystage.")
        return version, top[key]

    def mapping(self, required: Iterable[str], optional: Iterable[str] | None = ()) -> dict[str, "Value"]:
        """With no list of ``optional`` keys, any is allowed."""
        known = [*required, *(optional or ())]
        if not self.is_mapping:
            raise self.refuse(f"{self.key} must hold keys and values, such as {(known or ['NAME'])[0]}: ...")
        found: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key = Value(key_node, self.path, "a key")
            name = key.text()
            if name == "<<":
                merged = Value(node, self.path, self.key).mapping((), None if optional is None else known)
            elif optional is not None and name not in known:
                raise key.refuse(f"the key {name} is unknown. {nearest(name, known)}")
            elif name in found:
                raise key.refuse(f"the key {name} is given twice. Keep one.")
            else:
                found[name] = Value(node, self.path, name, key_node)
        found = merged | found
        if missing := [name for name in required if name not in found]:
            raise self.refuse(f"{self.key} lacks the key {missing[0]}. Add it.")
        return found

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    def items(self) -> list["Value"]:
        if not self.is_list or not self.node.value:
            raise self.refuse(f"{self.key} must be a list with at least one item.")
        return [Value(node, self.path, f"an item of {self.key}") for node in self.node.value]

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.refuse(f"{self.key} must be a single value.")
        return self.node.value.strip()

    def count(self, least: int = 1, most: int = 1024) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", self.text()) or not least <= int(self.text()) <= most:
            raise self.refuse(f"{self.key} must be a whole number from {least} to {most}, not {self.text()}.")
        return int(self.text())

    def seed(self) -> int:
        if not re.fullmatch(r"[0-9]{1,19}", self.text()):
            raise self.refuse(f"{self.key} must be a whole number of up to 19 digits, not {self.text()}.")
        return int(self.text())

    def ids(self) -> tuple[str, ...]:
        """A list of cards."""
        ids = [each.count(least=0) for each in self.items()]
        if len(set(ids)) < len(ids):
            raise self.refuse(f"{self.key} lists an id twice. Keep one.")
        return tuple(map(str, sorted(ids)))

    def as_type(self, kind: Any) -> Any:
        """As a flag of this type would be read. A mapping may stand for JSON text."""
        kinds = typing.get_args(kind) or (kind,)
        if str in kinds:
            return (
                json.dumps(yaml.safe_load(yaml.serialize(self.node)), default=str) if self.is_mapping else self.text()
            )
        if int in kinds:
            return self.count(0, 1 << 30)
        text = self.text().lower()
        if bool in kinds and text in _FLAGS:
            return _FLAGS[text]
        if float in kinds and re.fullmatch(r"[0-9]*\.?[0-9]+(e-?[0-9]+)?", text):
            return float(text)
        raise self.refuse(f"{self.key} must be {'true or false' if bool in kinds else 'a number'}, not {self.text()}.")

    def size(self) -> int:
        match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*([mgt]i?b)", self.text().lower())
        if not match or not float(match[1]):
            raise self.refuse(f"{self.key} must be a size with its unit, such as 60.5 GiB, not {self.text()}.")
        return int(float(match[1]) * _UNITS[match[2]])
