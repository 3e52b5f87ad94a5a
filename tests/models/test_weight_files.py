"""Which files the weights are read from, where a model has leftovers of earlier saves or links that lead nowhere."""

import json
import re
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.source import Source
from polystage.models.registry import open_model
from polystage.platforms.errors import PolystageError
from tests.support.engines import load, prompt
from tests.support.logits import expected_logits, logits_in_steps
from tests.support.tiny import edit_json, edit_tensors, reference, write_model

INDEX, EMBEDDING = "model.safetensors.index.json", "model.embed_tokens.weight"
STEMS = ["model", "diffusion_pytorch_model"]
OLD, NEW = torch.zeros(1, 2), torch.ones(1, 2)


def assert_runs_as(folder, meant):
    got = logits_in_steps(load(folder, "reference"), [prompt(9)], [(9,)])
    torch.testing.assert_close(got, expected_logits(meant, [prompt(9)]), atol=1e-4, rtol=1e-4)


def write_shards(folder, stem, shards, weight_map):
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def values(files):
    return {name: each.read(range(1)).tolist() for name, each in files.fetch().items()}


def test_a_leftover_copy_in_a_later_shard_does_not_run(tiny, editable):
    folder = editable(shard="100KB")
    last = max(folder.glob("*.safetensors"))
    assert json.loads((folder / INDEX).read_text())["weight_map"][EMBEDDING] < last.name
    save_file(load_file(last) | {EMBEDDING: torch.ones(263, 64, dtype=torch.bfloat16)}, folder / "changed")
    (folder / "changed").replace(last)
    assert_runs_as(folder, tiny("llama"))


@pytest.mark.parametrize("shard", ["1", "2", "3"])
def test_the_index_chooses_among_copies(tmp_path, shard):
    shards = {name: {"a": NEW if name == shard else OLD, name: NEW.clone()} for name in "123"}
    write_shards(tmp_path, "model", shards, {name: name for name in shards} | {"a": shard})
    assert values(CheckpointFiles(Source.open(str(tmp_path))))["a"] == NEW.tolist()


@pytest.mark.parametrize("listed", [{}, {"a": "three"}])
def test_copies_that_the_index_does_not_settle_are_refused(tmp_path, listed):
    shards = {"one": {"a": OLD, "b": NEW}, "two": {"a": OLD}, "three": {"d": NEW}}
    write_shards(tmp_path, "model", shards, listed | {"b": "one", "c": "two"})
    with pytest.raises(PolystageError, match="a is in both one and two"):
        CheckpointFiles(Source.open(str(tmp_path))).table()


def test_an_only_copy_is_read_wherever_the_index_puts_it_as_transformers_does(tmp_path):
    write_shards(tmp_path, "model", {"one": {"b": OLD}, "two": {"a": NEW}}, {"a": "one", "b": "two"})
    assert values(CheckpointFiles(Source.open(str(tmp_path)))) == {"a": NEW.tolist(), "b": OLD.tolist()}


def test_an_index_may_omit_a_tensor_or_list_one_that_was_dropped(tmp_path):
    write_shards(tmp_path, "model", {"model.safetensors": {"a": NEW}}, {"dropped": "model.safetensors"})
    assert values(CheckpointFiles(Source.open(str(tmp_path)))) == {"a": NEW.tolist()}


def test_a_sharded_folder_that_transformers_saved_over(editable):
    folder = editable(shard="100KB")
    index, model = (folder / INDEX).read_text(), reference(folder)
    model.lm_head.weight.data.neg_()
    model.save_pretrained(folder)
    (folder / INDEX).write_text(index)  # not every release leaves it
    assert [each.name for each in folder.glob("*.safetensors")] == ["model.safetensors"]
    assert_runs_as(folder, folder)


@pytest.mark.parametrize("stem", STEMS)
def test_one_file_beside_shards_is_refused_naming_both(tmp_path, stem):
    (folder := tmp_path / "part").mkdir()
    write_shards(folder, stem, {"one": {"a": OLD}}, {"a": "one", "b": "deleted"})
    save_file({"a": NEW}, folder / f"{stem}.safetensors")
    files = CheckpointFiles(Source.open(str(tmp_path)).within("part"), stem=stem)
    for read in (files.table, files.fetch):
        with pytest.raises(PolystageError, match=rf"part has both {stem}.safetensors and .* {stem}.safetensors.index"):
            read()
    (folder / "one").unlink()
    assert values(files) == {"a": NEW.tolist()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository's folder, its cached copy, and the files that it has been asked about."""
    made = SimpleNamespace(remote=tmp_path / "remote", cache=tmp_path / ("a" * 40), asked=[])
    made.remote.mkdir()
    made.cache.mkdir()

    def exists(repository, name, revision):
        made.asked.append(name)
        return (made.remote / name).exists()

    def download(repository, revision, allow_patterns, local_files_only=False, ignore_patterns=None):
        for pattern in [] if local_files_only else allow_patterns:
            for each in made.remote.glob(pattern):
                (made.cache / each.name).unlink(missing_ok=True)
                shutil.copy(each, made.cache)
        return str(made.cache)

    monkeypatch.setattr(huggingface_hub, "file_exists", exists)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return made


@pytest.mark.parametrize(("stem", "read"), [(STEMS[0], NEW), (STEMS[1], OLD)])
def test_a_repository_with_both_is_read_as_its_library_reads_it(hub, stem, read):
    write_shards(hub.remote, stem, {"one": {"a": OLD}}, {"a": "one"})
    save_file({"a": NEW}, hub.remote / f"{stem}.safetensors")
    assert values(CheckpointFiles(Source.open("owner/name"), stem=stem)) == {"a": read.tolist()}


def test_the_hub_is_not_asked_once_the_shards_are_here(hub):
    write_shards(hub.remote, "model", {"one": {"a": NEW}}, {"a": "one"})
    files = CheckpointFiles(Source.open("owner/name"))
    files.fetch()
    hub.asked.clear()
    assert values(files) == {"a": NEW.tolist()} and not hub.asked


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("saved", ["whole", "sharded", "not at all"])
def test_safetensors_come_before_a_pickle(hub, saved, on_hub):
    torch.save({"a": OLD}, hub.remote / "pytorch_model.bin")
    if saved == "whole":
        save_file({"a": NEW}, hub.remote / "model.safetensors")
    elif saved == "sharded":
        write_shards(hub.remote, "model", {"one": {"a": NEW}}, {"a": "one"})
    files = CheckpointFiles.of_transformers(Source.open("owner/name" if on_hub else str(hub.remote)))
    assert values(files) == {"a": (OLD if saved == "not at all" else NEW).tolist()}


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "chat_template.jinja",
        "tokenizer.model",
        "model.safetensors",
        INDEX,
        "codec.pth",
        "additional_chat_templates",
        "additional_chat_templates/tool_use.jinja",
    ],
)
def test_a_dangling_link_is_refused_by_name(editable, name):
    link = editable() / name
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to("../../blobs/0123")
    with pytest.raises(PolystageError, match=re.escape(f"{name} is a link to ../../blobs/0123")):
        open_model(str(link.parents[name.count("/")]))


@pytest.mark.parametrize("name", ["BiCodec", "BiCodec/config.yaml", "LLM/generation_config.json"])
def test_so_is_one_in_a_subfolder_that_the_model_reads(editable, name):
    link = (folder := editable("spark")) / name
    shutil.rmtree(link) if link.is_dir() else link.unlink(missing_ok=True)
    link.symlink_to("nowhere")
    with pytest.raises(PolystageError, match=f"{name} is a link to nowhere"):
        open_model(str(folder))


def test_sound_links_and_dangling_ones_that_are_no_part_of_the_model_are_accepted(tiny, tmp_path):
    for each in tiny("llama").iterdir():
        (tmp_path / each.name).symlink_to(each)
    for name in ("LICENSE", "optimizer.pth", "logs/train.txt", "checkpoint-5/config.json", ".git/index.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to("nowhere")
    assert_runs_as(tmp_path, tiny("llama"))


def test_a_dangling_link_in_the_cache_is_downloaded_again_or_else_refused(hub):
    (hub.cache / "generation_config.json").symlink_to("nowhere")
    with pytest.raises(PolystageError, match=r"generation_config\.json is a link"):
        Source.open("owner/name", hub.cache.name)
    (hub.remote / "generation_config.json").write_text('{"top_k": 3}')
    assert Source.open("owner/name", hub.cache.name).json("generation_config.json") == {"top_k": 3}


@pytest.mark.parametrize("name", ["llama", "olmo3"])
def test_a_tied_head_is_passed_over_only_if_it_is_a_copy(tmp_path, name):
    write_model(tmp_path, name, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].float()}))
    assert_runs_as(tmp_path, tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors["lm_head.weight"].neg_())
    stage = open_model(str(tmp_path)).main
    for step in (stage.check, stage.fetch):
        with pytest.raises(PolystageError, match=rf"lm_head\.weight differs from {EMBEDDING}.* tie_word_embeddings"):
            step()
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    assert_runs_as(tmp_path, tmp_path)


def test_deepseeks_prompt_encoder_is_the_only_code_fetched_without_trust(hub):
    (hub.remote / "encoding").mkdir()
    for name in ("encoding/encoding_dsv32.py", "encoding/test_encoding_dsv32.py", "modeling.py"):
        (hub.remote / name).touch()
    assert [each.name for each in Source.open("owner/name").folder.rglob("*.py")] == ["encoding_dsv32.py"]
