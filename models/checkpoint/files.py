"""The weight files of one checkpoint, safetensors or pickled, and the mapping of their tensor names."""

from dataclasses import dataclass, replace

from polystage.models.checkpoint.modelslim import weights_stem
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.state_dicts import StateDictFile
from polystage.models.checkpoint.tensors import (
    INDEX,
    TRANSFORMERS,
    StoredTensor,
    no_weights,
    read_table,
    tensor_names,
    weight_files,
)
from polystage.platforms.errors import PolystageError


@dataclass(frozen=True)
class CheckpointFiles:
    source: Source
    pickle: str = ""  # the pickled state dict that holds the tensors. Without one, the folder's safetensors do
    strip: str = ""  # a prefix that names may have in the file
    under: str = ""  # a prefix that they are given, to tell them from those of the stage's other checkpoints
    stem: str = TRANSFORMERS  # how the names of its safetensors files begin

    @classmethod
    def of_transformers(cls, source: Source, prefix: str = "") -> "CheckpointFiles":
        """Its safetensors if it has any, or else its pickle, as transformers chooses. Names are given ``prefix``."""
        pickle, single = "pytorch_model.bin", f"{TRANSFORMERS}.safetensors"
        here = {name for name in (pickle, single, TRANSFORMERS + INDEX) if (source.folder / name).exists()}
        safe = bool(here - {pickle}) if here else source.has(single)  # the hub is not asked about what was fetched
        return cls(source, "" if safe else pickle, strip=prefix, under=prefix)

    def table(self) -> dict[str, StoredTensor] | None:
        """Every tensor by name, or None if there are no weights. A pickle that is still on the hub counts as none."""
        if self.pickle:
            path = self.source.folder / self.pickle
            found = StateDictFile(path).table() if path.exists() else None
        else:
            found = read_table(self.source, self._stem)
        if found is None or not (self.strip or self.under):
            return found
        renamed = (replace(each, name=self.under + name.removeprefix(self.strip)) for name, each in found.items())
        return {each.name: each for each in renamed}

    def names(self) -> set[str]:
        """Those in its safetensors files, as they are stored. It is cheaper than ``table``."""
        return tensor_names(self.source, self._stem)

    def fetch(self) -> dict[str, StoredTensor]:
        """Bring the weights to this node, and list them."""
        source = self.source
        source.fetch([self.pickle] if self.pickle else weight_files(source, self._stem))
        if (table := self.table()) is not None:
            return table
        if self.pickle:
            raise PolystageError(
                f"{source.name} lacks {source.subfolder}{self.pickle}. Add it from the model's source."
            )
        raise no_weights(source, self._stem)

    @property
    def _stem(self) -> str:
        return weights_stem(self.source) if self.stem == TRANSFORMERS else self.stem
