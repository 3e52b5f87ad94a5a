"""Checkpoints in subfolders and in pickles."""

import fractions
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from polystage.engine.request import Request, SamplingParams
from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.families.llama import llama
from polystage.models.stage import DecoderStage
from polystage.models.weight_builder import ModelContext
from polystage.platforms.errors import PolystageError
from tests.support.engines import CPU, answers, load, make_engine, prompt

VALUES = torch.arange(48.0).view(6, 8)
TENSORS = {"a": VALUES[1:5], "b": VALUES.T, "c": torch.nn.Parameter(VALUES.bfloat16().view(2, 3, 8))}


def table_of(folder):
    return CheckpointFiles(Source.open(str(folder)), "weights.pth").table()


@pytest.mark.parametrize("zipped", [True, False])
def test_part_of_a_pickled_tensor_is_read_whatever_its_strides(tmp_path, zipped):
    torch.save({"state_dict": TENSORS, "step": 7}, tmp_path / "weights.pth", _use_new_zipfile_serialization=zipped)
    table = table_of(tmp_path)
    assert {name: each.shape for name, each in table.items()} == {"a": (4, 8), "b": (8, 6), "c": (2, 3, 8)}
    for name, each in TENSORS.items():
        for _ in range(2):  # what is read is a copy
            part = table[name].read(range(1, 4), range(2, 5))
            assert torch.equal(part, each.flatten(0, -2)[1:4, 2:5])
            part.zero_()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("content", "kept", "message"),
    [
        (TENSORS | {"extra": fractions.Fraction(1, 2)}, None, "objects other than tensors"),
        ([VALUES], None, "holds no state dict"),
        (TENSORS, -40, "truncated"),
        (TENSORS, 0, "truncated"),
    ],
)
def test_a_bad_pickle_is_refused_by_name(tmp_path, zipped, content, kept, message):
    torch.save(content, path := tmp_path / "weights.pth", _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(PolystageError, match=f"weights.pth .*{message}"):
        table_of(tmp_path)["c"].read(range(1))


def test_a_decoder_loads_from_a_subfolder(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "LLM")
    source = Source.open(str(tmp_path)).within("LLM")
    config = Config(source.json("config.json"))
    stage = DecoderStage("language", source, config.dtype, None, llama(config))
    stage.check()
    stage.fetch()
    model, builder = stage.build(ModelContext(CPU, torch.float32))
    builder.load()
    request = Request("a", prompt(9), 4, SamplingParams(temperature=0))
    assert answers(make_engine((model, builder)), request) == answers(
        make_engine(load(tiny("llama"), "reference")), request
    )
    (source.folder / "model.safetensors").unlink()
    with pytest.raises(PolystageError, match=r"LLM/model\.safetensors is missing"):
        stage.fetch()


def test_the_hub_is_asked_for_a_subfolders_files_and_only_by_fetch(tmp_path, monkeypatch):
    remote, cache, downloads = tmp_path / "remote", tmp_path / "cache", []
    for each in (remote, cache):
        (each / "part").mkdir(parents=True)
    save_file({"a": VALUES}, remote / "part/model.safetensors")
    torch.save({"b": VALUES}, remote / "part/weights.pth")

    def header(repository, name, revision):
        assert (repository, name, revision) == ("owner/name", "part/model.safetensors", "abc")
        return SimpleNamespace(tensors={"a": SimpleNamespace(dtype="F32", shape=[6, 8], data_offsets=[0, 192])})

    def download(repository, revision, allow_patterns):
        downloads.extend(shutil.copy(remote / name, cache / name) for name in allow_patterns)

    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    source = Source("owner/name", "abc", cache).within("part")
    plain, pickled = CheckpointFiles(source), CheckpointFiles(source, "weights.pth", under="other.")
    assert plain.table()["a"].shape == (6, 8) and pickled.table() is None and not downloads
    assert torch.equal(plain.fetch()["a"].read(range(6)), VALUES)
    assert torch.equal(pickled.fetch()["other.b"].read(range(6)), VALUES)
    assert len(downloads) == 2
