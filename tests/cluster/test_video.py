"""Videos through real Ray and HTTP."""

import contextlib
import io
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import psutil
import pytest
import torch
from PIL import Image

from polystage.cluster.media.mp4 import encode_part
from polystage.models.video import DenoiseParams, VideoParams
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.processes import Served, alive, polystage, until
from tests.support.tiny_video import PROMPT, moving, pictures, played, reference_frames
from tests.support.tiny_vision import data_url

ROUTE = "/v1/videos"
BODY = {"prompt": PROMPT, "size": "64x64", "num_frames": 100, "seed": 7}
SHOT = VideoParams(64, 64, 100, 7, DenoiseParams((2, 2, 2), 1, amplify_first_chunk=True))


def serving(tiny, faults, *flags):
    """With a thread each, stages do not take turns, so one that is held at a gate holds up no other."""
    flags = ["--no-warm-spares", "--threads-per-rank", 1, "--hang-timeout", 300, *flags]
    return Served(tiny("helios"), "--state-dir", faults / "state", *flags, env=with_faults(faults))


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def served(tiny, faults):
    with serving(tiny, faults, "--api-server-count", 2) as server:
        server.ready()
        until(lambda: len(server.http.get("/v1/cluster").json()["ingresses"]) == 2, "both ingresses")
        yield server


def start(served, **fields):
    reply = served.http.post(ROUTE, json=BODY | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def job(served, name):
    return served.http.get(f"{ROUTE}/{name}").json()


def ended(served, name):
    until(lambda: job(served, name)["status"] in ("completed", "failed"), "the job to end", 500)
    return job(served, name)


def content(served, name):
    assert ended(served, name)["error"] is None
    return served.http.get(f"{ROUTE}/{name}/content").content


def held(served, faults, chunk=2):
    """A job that has stored this many chunks, and the rank that is held before its next."""
    gate, name = order(faults, chunk_gate=chunk), start(served)
    rank = held_at_gate(faults, gate)
    until(lambda: job(served, name)["frames_ready"] == 33 * chunk, "the chunks before the gate")
    return name, rank


def assert_encodes(video, frames):
    """H.264 is lossy, so the reference goes through it too. One level of difference may tip its choices."""
    theirs = torch.cat([played(encode_part(each.numpy(), 24)) for each in frames.split(33)]).float()
    ours = played(video).float()
    assert ours.shape == theirs.shape and (ours - theirs).abs().mean() < (ours - theirs.roll(1, 0)).abs().mean() / 3


@pytest.fixture(scope="module")
def video(served):
    return content(served, start(served))


def test_the_video_is_diffusers_frames_as_h264_that_browsers_play(tiny, video):
    assert_encodes(video, reference_frames(tiny("helios"), SHOT))
    with av.open(io.BytesIO(video)) as file:
        stream = file.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate, stream.frames) == ("h264", "yuv420p", 24, 100)
    assert video.index(b"moov") < video.index(b"mdat")


def test_openais_client_makes_lists_downloads_and_deletes(tiny, served):
    picture, data = pictures(moving(1))[0], io.BytesIO()
    picture.save(data, "PNG")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        videos, settings = served.client.videos, {"seed": 1, "extra_params": {"pyramid_steps": [1, 2, 1]}}
        made = videos.create_and_poll(
            prompt=PROMPT, seconds="1", size="64x64", input_reference=("a.png", data.getvalue()), extra_body=settings
        )
        assert (made.status, made.progress, made.seconds, made.size) == ("completed", 100, "1", "64x64")
        assert made.expires_at - made.completed_at == 7 * 24 * 3600
        shot = VideoParams(64, 64, 24, 1, DenoiseParams((1, 2, 1), 1, amplify_first_chunk=True))
        assert_encodes(videos.download_content(made.id).read(), reference_frames(tiny("helios"), shot, image=picture))
        for variant, kind in ("thumbnail", "WEBP"), ("spritesheet", "JPEG"):
            assert Image.open(io.BytesIO(videos.download_content(made.id, variant=variant).read())).format == kind
        newer = start(served, num_frames=1)
        assert [each.id for each in videos.list(limit=1)][:2] == [newer, made.id]
        assert [each.id for each in videos.list(order="asc", after=made.id)] == [newer]
        assert videos.delete(made.id).deleted and served.http.get(f"{ROUTE}/{made.id}").status_code == 404


def test_a_video_is_continued(tiny, served):
    clip = encode_part(moving(40), 24)
    settings = {"video_reference": json.dumps({"video_url": data_url(clip)}), "num_frames": 9}
    reply = served.http.post(f"{ROUTE}/sync", data=BODY | settings)
    theirs = reference_frames(
        tiny("helios"), VideoParams(64, 64, 9, 7, SHOT.recipe), video=pictures(played(clip).numpy())
    )
    assert_encodes(reply.content, theirs)


@pytest.mark.parametrize(("width", "height", "frames"), [(832, 480, 1), (64, 64, 240), (2, 130, 34)])
def test_any_even_size_and_any_length_come_back_exactly(served, width, height, frames):
    fields = {"pyramid_num_inference_steps_list": [1, 1, 1], "is_amplify_first_chunk": False, "fps": 29.97}
    name = start(served, size=None, width=width, height=height, num_frames=frames, **fields)
    assert played(content(served, name)).shape == (frames, height, width, 3)
    (warning,) = job(served, name)["warnings"]
    assert "trained on 640x384" in warning and ("jump" in warning) == (height > width)


@pytest.mark.parametrize(
    ("asked", "status", "part"),
    [("0-9", 206, slice(10)), ("100-", 206, slice(100, None)), ("-7", 206, slice(-7, None))],
)
def test_ranges(served, video, asked, status, part):
    url = f"{ROUTE}/{served.http.get(ROUTE, params={'order': 'asc'}).json()['first_id']}/content"
    whole, reply = served.http.get(url).content, served.http.get(url, headers={"Range": f"bytes={asked}"})
    assert (reply.status_code, reply.content) == (status, whole[part])
    assert served.http.get(url, headers={"Range": f"bytes={len(whole)}-"}).status_code == 416
    assert served.http.get(url, headers={"Range": f"bytes={asked}", "If-Range": '"old"'}).content == whole


def test_a_large_file_arrives_whole(served, faults):
    name, large = ended(served, start(served, num_frames=1))["id"], bytes(range(256)) * 200_000
    (faults / "state/jobs" / name / "video.mp4").write_bytes(large)
    assert hash(content(served, name)) == hash(large)


def test_states_are_truthful_chunks_can_be_watched_and_deleting_stops_the_work(served, faults, video):
    name, _ = held(served, faults)
    waiting = start(served, num_frames=1, is_amplify_first_chunk=False)
    assert [(job(served, each)["status"], job(served, each)["progress"]) for each in (name, waiting)] == [
        ("in_progress", 50),
        ("queued", 0),
    ]
    assert served.http.get(f"{ROUTE}/{name}/content").status_code == 409
    assert torch.equal(played(served.http.get(f"{ROUTE}/{name}/content?variant=preview").content), played(video)[:66])
    ranged = served.http.get(f"{ROUTE}/{name}/content?variant=preview", headers={"Range": "bytes=0-"})
    assert (ranged.status_code, ranged.headers["location"]) == (307, "content?variant=preview&chunks=2")
    assert len(played(served.http.get(f"{ROUTE}/{name}/content?variant=preview&chunks=1").content)) == 33
    passes = len((faults / "passes").read_text())
    served.http.delete(f"{ROUTE}/{name}")
    until(lambda: job(served, waiting)["status"] == "in_progress", "the next job")
    order(faults)
    assert ended(served, waiting)["status"] == "completed" and not (faults / "state/jobs" / name).exists()
    assert len((faults / "passes").read_text()) == passes + 6  # the next job's own


def test_a_full_disk_fails_that_job_and_no_other(served, faults, video):
    name, _ = held(served, faults)
    (faults / "state/jobs" / name / "part-2.mp4").symlink_to("/dev/full")
    other = start(served)
    order(faults)
    error = ended(served, name)["error"]
    assert error["code"] == "disk_full" and "--state-dir" in error["message"]
    assert content(served, other) == video


def test_a_killed_denoiser_takes_up_at_its_chunk(served, faults, video):
    name, rank = held(served, faults)
    passes = len((faults / "passes").read_text())
    rank.kill()
    assert content(served, name) == video and served.ranks("denoiser")[0]["restarts"] == 1
    assert len((faults / "passes").read_text()) == passes + 2 * 6


def test_a_video_outlives_the_ingress_that_runs_it_and_no_rank_restarts(served, faults, video):
    def ranks():
        return [
            (rank["pid"], rank["restarts"]) for each in served.plan()["stages"] for rank in served.ranks(each["name"])
        ]

    def taken_over():
        with contextlib.suppress(httpx.HTTPError):
            return served.http.get("/v1/cluster").is_success and holders()

    def holders():
        ingresses = [each for each in alive(served.members()) if each.name().startswith("ray::ServeRepli")]
        return [each for each in ingresses if str(lock) in {file.path for file in each.open_files()}]

    (name, _), before = held(served, faults), ranks()
    lock = faults / "state/jobs" / name / "lock"
    (runner,) = holders()
    runner.kill()
    until(lambda: not alive([runner]) and taken_over(), "another ingress to take the job")
    assert job(served, name)["progress"] == 50
    order(faults)
    assert content(served, name) == video and ranks() == before


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"size": "1024x1024"}, "size", "--max-video-size 1024x1024"),
        ({"size": "65x64"}, "size", "even"),
        ({"size": "large"}, "size", "such as"),
        ({"prompt": " "}, "prompt", "blank"),
        ({"num_frames": 0}, "num_frames", "greater"),
        ({"num_frames": None, "seconds": 1e6}, "seconds", "limit"),
        (
            {"extra_params": '{"pyramid_num_inference_steps_list": [2]}'},
            "pyramid_num_inference_steps_list",
            "3 numbers",
        ),
        ({"extra_params": "{"}, "extra_params", "dictionary"),
        ({"flow_shift": 3}, "flow_shift", "not supported"),
        ({"input_reference": data_url(b"\x89PNG and no more")}, "input_reference", "corrupt"),
        ({"input_reference": {"image_url": data_url(b"words")}}, "input_reference", "corrupt"),
        ({"input_reference": {"file_id": "a"}}, "input_reference", "must be a file"),
        ({"video_reference": data_url(encode_part(moving(32), 24))}, "video_reference", "needs 33"),
        ({"image_reference": "a", "video_reference": "b"}, "video_reference", "Send one"),
    ],
)
def test_bad_requests_are_refused_before_they_are_jobs(served, fields, param, words):
    before = served.http.get(ROUTE).json()["first_id"]
    reply = served.http.post(ROUTE, content=json.dumps(BODY | fields))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param) and words in reply.text
    assert served.http.get(ROUTE).json()["first_id"] == before


def test_a_long_prompt_is_a_warning_and_other_routes_say_where_to_go(served):
    name = start(served, prompt="red " * 600, num_frames=1)
    assert "89 tokens over" in job(served, name)["warnings"][-1] and ended(served, name)["status"] == "completed"
    assert "/v1/videos" in served.http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["message"]
    assert {served.http.get(f"{ROUTE}/{each}").status_code for each in ("video_0", "%2e%2e", "%00")} == {404}


@pytest.mark.drill
def test_a_job_outlives_its_server_unless_its_request_was_waiting_for_it(tiny, tmp_path):
    with ThreadPoolExecutor(1) as pool, serving(tiny, tmp_path, "--max-video-size", "64x64") as first:
        finished = start(first.ready())
        video, (name, _), waiting = content(first, finished), held(first, tmp_path), start(first)
        pool.submit(first.http.post, f"{ROUTE}/sync", json=BODY)
        until(lambda: len(first.http.get(ROUTE).json()["data"]) == 4, "the job of the request that waits")
    passes = len((tmp_path / "passes").read_text())
    with serving(tiny, tmp_path, "--max-video-size", "64x64") as second:
        assert [content(second.ready(), each) for each in (finished, name, waiting)] == [video] * 3
        assert len((tmp_path / "passes").read_text()) == passes + 3 + 2 * 6 + 5 * 6  # its proof, and those two
        assert len(second.http.get(ROUTE).json()["data"]) == len(list((tmp_path / "state/jobs").iterdir())) == 3


@pytest.mark.drill
def test_a_denoiser_split_both_ways_gives_the_same_video_though_a_rank_is_killed(tiny, tmp_path):
    with serving(tiny, tmp_path, "--max-video-size", "64x64", "-tp", 2, "-sp", 2) as server:
        name, _ = held(server.ready(), tmp_path, chunk=1)
        psutil.Process(server.ranks("denoiser")[3]["pid"]).kill()
        assert_encodes(content(server, name), reference_frames(tiny("helios"), SHOT))


@pytest.mark.drill
def test_the_request_that_failed_elsewhere_runs_on_a_simulated_910b(tiny, tmp_path):
    folder = tiny("helios", gamma=1 / 3, heads=1, layers=1)
    settings = {"pyramid_num_inference_steps_list": [2, 2, 2], "guidance_scale": 1, "is_amplify_first_chunk": True}
    flags = ["--simulate", "1xascend-910b", "--num-frames", 240, "--extra-params", json.dumps(settings)]
    done = polystage("run", folder, PROMPT, "-o", tmp_path / "out.mp4", *flags)
    assert done.returncode == 0 and "making the video" in done.stderr and "Warning" not in done.stderr, done.stderr
    frames = played((tmp_path / "out.mp4").read_bytes())
    assert frames.shape == (240, 384, 640, 3) and frames[::40].float().std() > 10
