"""Videos and batches that meet another model under the same name, and those stored without a fingerprint."""

import asyncio
import contextlib
import io
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from polystage.cluster.cli import batch as command
from polystage.cluster.launch.terminal import Terminal
from polystage.cluster.media.mp4 import encode_part
from polystage.cluster.protocols.openai.video import VideoRequest, describe
from polystage.cluster.tasks.video.job_params import JobParams
from polystage.models.registry import open_model
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from tests.support.batches import line, rows
from tests.support.local_server import (
    FakeServedModel,
    LocalServer,
    batch,
    content,
    ended,
    eventually,
    fine_tune,
    submit,
)
from tests.support.tiny_video import PROMPT, denoised, moving, pictures, played, run_job
from tests.support.tiny_vision import data_url

pytestmark = pytest.mark.usefixtures("without_ranks")
STORED = Path(__file__).parents[1] / "data/stored-32bb811"
LINES = [line(name, prompt=name) for name in "abc"] + ["not JSON"]
VIDEO = {"size": "64x64", "num_frames": 34, "seed": 7, "pyramid_steps": [1, 1, 1], "amplify_first_chunk": False}


def makers(data):
    return {name: row["response"]["body"]["by"] for name, row in rows(data.decode()).items() if name}


async def video_of(model, job):
    job = await ended(model.handler.jobs.store, job.id)
    with (await model.handler.content(job.id))[1] as file:
        return file.read(), [each for each in describe(model.handler, job)["warnings"] if "started again" in each]


async def half_made(model, **fields):
    async with LocalServer(model).running():
        job = await model.handler.create(VideoRequest(prompt=PROMPT, **VIDEO | fields))
        await eventually(lambda: model.handler.jobs.store.get(job.id).done)
    return job


@pytest.fixture(scope="module")
def picture():
    pictures(moving(1))[0].save(file := io.BytesIO(), "PNG")
    return data_url(file.getvalue())


@pytest.mark.parametrize("tuned", [False, True])
def test_a_video_carries_on_with_a_copy_and_starts_again_with_a_fine_tune(tiny, editable, tmp_path, picture, tuned):
    folder = editable("helios")
    if tuned:
        fine_tune(folder / "transformer", "proj_out")

    async def run():
        job = await half_made(FakeServedModel(tiny("helios"), "m", tmp_path, gate="1"), image_reference=picture)
        async with LocalServer(model := FakeServedModel(folder, "m", tmp_path)).running():
            video, warnings = await video_of(model, job)
            assert (model.asked, len(warnings)) == (([0, 1], 1) if tuned else ([1], 0))
            fresh = await model.handler.create(VideoRequest(prompt=PROMPT, image_reference=picture, **VIDEO))
            assert await video_of(model, fresh) == (video, [])

    asyncio.run(run())


def test_a_video_whose_reference_was_not_kept_fails_rather_than_mix(tiny, tmp_path, picture):
    async def run():
        job = await half_made(FakeServedModel(tiny("helios"), "m", tmp_path, gate="1"), image_reference=picture)
        (tmp_path / "jobs" / job.id / "reference").unlink()
        async with LocalServer(model := FakeServedModel(tiny("helios"), "m", tmp_path, dtype="float32")).running():
            return (await ended(model.handler.jobs.store, job.id)).error["code"], model.asked

    assert asyncio.run(run()) == ("model_changed", [])


@pytest.mark.parametrize("changed", ["nothing", "its model", "another model"])
def test_a_batch_starts_again_if_its_model_has_changed_and_keeps_the_earlier_rows(tiny, editable, tmp_path, changed):
    old, new = tiny("llama"), fine_tune(editable()) if changed == "its model" else editable()
    lines = [line(name, prompt=name, model="m") for name in "abc"] + ["not JSON"]

    async def run():
        async with LocalServer(
            FakeServedModel(old, "m", tmp_path, gate="c"), FakeServedModel(old, "other", tmp_path)
        ).running() as service:
            name = await submit(service, lines)
            await eventually(lambda: batch(service, name)["request_counts"]["completed"] == 2)
        other = FakeServedModel(old, "other", tmp_path, dtype="float32" if changed == "another model" else "auto")
        async with LocalServer(FakeServedModel(new, "m", tmp_path), other).running() as service:
            await ended(service.batches.store, name)
            return service, batch(service, name)

    service, found = asyncio.run(run())
    assert (found["status"], found["request_counts"]) == ("completed", {"total": 4, "completed": 3, "failed": 1})
    made, before = makers(content(service, found["output_file_id"])), dict.fromkeys("ab", str(old))
    if changed == "its model":
        (warning,) = found["warnings"]
        output, errors = (content(service, each) for each in re.findall(r"file_\w+", warning))
        assert made == dict.fromkeys("abc", str(new)) and makers(output) == before
        assert errors == content(service, found["error_file_id"])
    else:
        assert made == before | {"c": str(new)} and not found["warnings"]


def test_a_batch_does_not_take_a_video_that_another_model_finished(tiny, editable, tmp_path):
    fine_tune((tuned := editable("helios")) / "transformer", "proj_out")

    async def run():
        first = FakeServedModel(tiny("helios"), "m", tmp_path, gate="0")
        async with LocalServer(first).running() as service:
            name = await submit(
                service, [line("a", "/v1/videos", prompt=PROMPT, **VIDEO | {"num_frames": 1})], "/v1/videos"
            )
            (job,) = await eventually(first.handler.jobs.store.open_jobs)
        first.gate, (alone := LocalServer(first)).statuses = "", []  # it makes videos, and runs no batch
        async with alone.running():
            old, _ = await video_of(first, job)
        async with LocalServer(second := FakeServedModel(tuned, "m", tmp_path)).running() as service:
            await ended(service.batches.store, name)
            row = json.loads(content(service, batch(service, name)["output_file_id"]))
            assert second.asked == [0] and content(service, row["response"]["body"]["file_id"]) != old

    asyncio.run(run())


@pytest.fixture
def run_batch(tmp_path, monkeypatch, capsys):
    """``polystage batch``, which returns what it said and the prompts or chunks that it did."""

    def run(folder, name="m", fits=True, **options):
        model = FakeServedModel(folder, name, tmp_path / "state", **options)

        @contextlib.contextmanager
        def launched(*_):
            if not fits:
                raise PolystageError("It does not fit.")
            yield SimpleNamespace(plans=[SimpleNamespace(task="text")])

        async def whole(work):
            model.opening = asyncio.create_task(asyncio.sleep(0))
            async with (server := LocalServer(model)).running():
                await work(server)

        monkeypatch.setattr(command, "launched", launched)
        monkeypatch.setattr(command, "run_with", lambda plans, terminal, work: asyncio.run(whole(work)))
        files = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
        command.run_batch(str(folder), *files, Options(served_model_name=name, **options), None, Terminal())
        return capsys.readouterr().err, model.asked

    return run


@pytest.mark.parametrize("kept", [3, 4], ids=["unfinished", "finished"])
def test_the_command_sets_another_models_rows_aside(tiny, editable, tmp_path, run_batch, kept):
    old, new, output = tiny("llama"), editable(), tmp_path / "results.jsonl"
    (tmp_path / "requests.jsonl").write_text("\n".join(LINES))
    run_batch(old)
    assert run_batch(new, fits=False)[1] == [], "a copy needs no launch"
    output.write_bytes(before := b"".join(output.read_bytes().splitlines(keepends=True)[:kept]))
    with pytest.raises(PolystageError, match="not fit"):
        run_batch(fine_tune(new), fits=False)
    assert output.read_bytes() == before

    printed, _ = run_batch(new)
    assert f"starts again. Its {kept} earlier rows are in {tmp_path}/results.superseded-1.jsonl" in printed
    assert makers(second := output.read_bytes()) == dict.fromkeys("abc", str(new)) and "of which 1 failed" in printed
    assert sorted(run_batch(new, quantization="int8")[1]) == list("abc")
    assert [each.read_bytes() for each in sorted(tmp_path.glob("results.superseded-*"))] == [before, second]


def test_the_videos_of_rows_that_are_set_aside_stay_as_they_were(editable, tmp_path, run_batch):
    def video(name):
        return (tmp_path / json.loads((tmp_path / name).read_text())["response"]["body"]["path"]).read_bytes()

    (tmp_path / "requests.jsonl").write_text(line("a", "/v1/videos", prompt=PROMPT, **VIDEO | {"num_frames": 1}))
    run_batch(folder := editable("helios"))
    before = video("results.jsonl")
    run_batch(fine_tune(folder / "transformer", "proj_out").parent)
    assert video("results.superseded-1.jsonl") == before != video("results.jsonl")


def test_an_output_without_fingerprints_is_carried_on(tiny, tmp_path, run_batch):
    shutil.copy(STORED / "requests.jsonl", tmp_path)
    output = Path(shutil.copy(STORED / "results.jsonl", tmp_path))
    assert "all 4 requests, of which 1 failed" in run_batch(tiny("llama"), "llama", fits=False)[0]
    whole = (STORED / "results.jsonl").read_bytes()
    assert output.read_bytes() == whole
    output.write_bytes(kept := b"".join(whole.splitlines(keepends=True)[:-1]))
    assert len(run_batch(tiny("llama"), "llama")[1]) == 1
    assert output.read_bytes().startswith(kept) and rows(output.read_text()).keys() == rows(whole.decode()).keys()


def test_a_store_of_version_2_opens_whole_and_its_work_carries_on(tiny, tmp_path):
    state = shutil.copytree(STORED / "state", tmp_path / "state")
    (part,), (done,), (begun,) = (STORED.rglob(name) for name in ("part-0.mp4", "video.mp4", "output.jsonl"))

    async def run():
        text, video_model = (
            FakeServedModel(tiny("llama"), "llama", state),
            FakeServedModel(tiny("helios"), "helios", state),
        )
        finished, half = await video_model.handler.jobs.page(None, 9, False)
        assert (finished.status, half.done) == ("completed", 1)
        async with LocalServer(text, video_model).running() as service:
            assert await video_of(video_model, finished) == (done.read_bytes(), [])
            video, warnings = await video_of(video_model, half)
            found = service.describe(await ended(service.batches.store, begun.parent.name))
        assert (video_model.asked, len(text.asked), warnings, found["warnings"]) == ([1], 1, [], [])
        return service, found, played(video), JobParams.from_json(half.request).video

    service, found, frames, params = asyncio.run(run())
    assert found["request_counts"] == {"total": 4, "completed": 3, "failed": 1}
    assert content(service, found["input_file_id"]) == (STORED / "requests.jsonl").read_bytes().strip()
    assert content(service, found["output_file_id"]).startswith(begun.read_bytes())
    video_pipeline, stored = (
        open_model(str(tiny("helios"))).video_pipeline,
        safetensors.torch.load_file(part.with_name("state-1.safetensors")),
    )
    rest = run_job(
        video_pipeline.decoder,
        video_pipeline.decoder_inputs(
            params, denoised(video_pipeline.denoiser, video_pipeline.denoiser_inputs(params, stored, 1)), 1
        ),
    )
    assert torch.equal(frames, torch.cat([played(part.read_bytes()), played(encode_part(rest.numpy(), 24))]))
