"""What a model's fingerprint tells apart, what it overlooks, and how little it reads."""

import dataclasses
import json
import os
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from polystage.cluster.storage.provenance import fingerprint_of, outdated
from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.fingerprint import fingerprint, weights_fingerprint
from polystage.models.checkpoint.source import Source
from polystage.models.registry import open_model
from polystage.placement.options import Options
from polystage.placement.pin import Pin
from tests.support.local_server import fine_tune
from tests.support.tiny import edit_json


def of(folder, **options):
    return fingerprint_of(open_model(str(folder)), Options(**{"served_model_name": "m"} | options))


def of_files(folder):
    return fingerprint(source := Source.open(str(folder)), [CheckpointFiles(source)], None)


@pytest.mark.parametrize("name", ["llama", "idefics", "spark", "drama", "helios"])
def test_a_copy_is_the_same_until_any_of_its_files_changes(tiny, editable, name):
    folder, original = editable(name), of(tiny(name))
    files = [each for each in folder.rglob("*") if each.is_file() and not each.name.endswith(".index.json")]
    for stray in ("README.md", "trainer_state.json", "._config.json", "checkpoint-5/config.json"):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("{}")
    model, options = open_model(str(folder)), Options(served_model_name="m")
    assert fingerprint_of(model, options) == original
    for path in files:
        data = path.read_bytes()
        start = 8 + struct.unpack("<Q", data[:8])[0] if path.suffix == ".safetensors" else 0
        path.write_bytes(data[:start] + bytes(len(data) - start))
        assert fingerprint_of(model, options) != original, path
        path.write_bytes(data)


def test_a_ranks_follows_its_weights_and_config_but_not_the_tokenizers_files(editable):
    def of_rank():
        return weights_fingerprint(source := Source.open(str(folder)), [CheckpointFiles(source)])

    folder = editable()
    original = of_rank()
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    edit_json(folder / "generation_config.json", top_k=3)
    assert of_rank() == original
    fine_tune(folder)
    tuned = of_rank()
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    assert len({original, tuned, of_rank()}) == 3


def test_a_change_to_any_one_tensor_shows_and_sharding_does_not(tiny, tmp_path):
    names = load_file(tiny("llama") / "model.safetensors")
    found = {of_files(fine_tune(shutil.copytree(tiny("llama"), tmp_path / name), name)) for name in names}
    assert len(found | {of_files(tiny("llama"))}) == len(names) + 1
    assert len(list(tiny("llama", shard="20KB").glob("*.safetensors"))) > 1
    assert of_files(tiny("llama", shard="20KB")) == of_files(tiny("llama"))


def test_options_count_if_they_change_results(tiny):
    folder = tiny("idefics")
    layout = {"tensor_parallel_size": 2, "device": "cpu", "max_num_seqs": 3, "state_dir": "a", "quantization": "none"}
    assert of(folder, **layout) == of(folder)
    others = [{"dtype": "float32"}, {"dtype": "float16"}, {"quantization": "int8"}, {"quantization": "int4"}]
    others += [{"chat_template": "{{ messages }}"}, {"mm_processor_kwargs": '{"do_image_splitting": false}'}]
    others += [{"pins": {"vision": Pin({"dtype": "float32"})}}]
    found = {of(folder, **each) for each in others}
    assert len(found) == len(others) and all(outdated([each], [of(folder)]) for each in found)


def test_work_is_outdated_only_by_another_model_under_its_own_name(tiny):
    first, second = (of(tiny("llama"), served_model_name=name) for name in "ab")
    changed = of(tiny("llama"), served_model_name="b", dtype="float32")
    assert not outdated([first, None], [changed, first, None]) and not outdated([second], [first])
    assert outdated([first, second], [first, changed])


def test_600_gigabytes_take_a_few_megabytes_of_reading(tmp_path, monkeypatch):
    size, count, read = 2 * 10**9, 300, []
    entries = {
        f"t{n}": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [n * size, (n + 1) * size]}
        for n in range(count)
    }
    header = json.dumps(entries).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + count * size)
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *given: read.append(given[1]) or pread(*given))
    of_files(tmp_path)
    assert len(read) >= count and sum(read) < 8 << 20


def test_a_hub_model_is_known_by_its_commit_with_or_without_its_weights(editable, monkeypatch):
    for name in ("fetch", "remote_header"):
        monkeypatch.delattr(Source, name)
    source = Source("owner/name", "a" * 40, editable())
    whole = fingerprint(source, [CheckpointFiles(source)], None)
    (source.folder / "model.safetensors").unlink()
    later = dataclasses.replace(source, revision="b" * 40)
    assert (
        fingerprint(source, [CheckpointFiles(source)], None)
        == whole
        != fingerprint(later, [CheckpointFiles(later)], None)
    )


def test_the_digests_that_stored_work_holds_stay_as_they_are(tmp_path):
    """A release that changed them would start everyone's work again."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 8} | sizes))
    save_file(
        {"large": torch.arange(1 << 21, dtype=torch.int32), "small": torch.ones(3)}, tmp_path / "model.safetensors"
    )
    assert of(tmp_path) == "62c66a7a-4b9e703617ddf31cc7227fc3"


def test_deepseeks_prompt_encoder_counts(editable):
    original = of_files(folder := editable())
    (folder / "encoding").mkdir()
    (folder / "encoding" / "encoding_dsv4.py").write_text("TOOLS_TEMPLATE = ''")
    assert of_files(folder) != original
