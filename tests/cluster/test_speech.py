"""Speech through real Ray and HTTP: on the CPU, and on the simulated cards that each model has failed on elsewhere."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from polystage.engine.request import Request, SamplingParams
from polystage.models.registry import open_model
from tests.support.engines import drain, load_once, make_engine
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.processes import Served, polystage, until
from tests.support.streams import events_of
from tests.support.tiny_speech import hum, samples_of, wav
from tests.support.tiny_vision import data_url

ROUTE = "/v1/audio/speech"
BODY = {"input": "Hello there.", "response_format": "wav", "seed": 3, "max_new_tokens": 100}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def served(tiny, faults):
    (faults / "voices").mkdir()
    (faults / "voices/humming.wav").write_bytes(wav(hum()))
    (faults / "voices/humming.txt").write_text("Hm.")
    flags = ["--no-warm-spares", "--voices-dir", faults / "voices", "--state-dir", faults / "state"]
    with Served(tiny("spark"), *flags, env=with_faults(faults)) as server:
        yield server.ready()


def say(served, **fields):
    reply = served.http.post(ROUTE, json=BODY | fields)
    assert reply.status_code == 200, reply.text
    return reply


def same(first, second):
    first, second = (samples_of(each) if isinstance(each, bytes) else each for each in (first, second))
    return first.shape == second.shape and (first - second).abs().max() < 1e-3 < first.abs().max() / 10


@pytest.fixture(scope="module")
def clip(served):
    return say(served).content


def test_ready_means_that_every_stage_has_answered(served):
    assert [(each["name"], each["finished"] > 0) for each in served.plan()["stages"] if each["kind"] == "batch"] == [
        ("reference", True),
        ("codec", True),
    ]
    assert '"0.08 s of sound"' in served.output and "/v1/audio/speech" in served.output


@torch.no_grad()
def test_a_clone_is_transformers_tokens_through_the_whole_codec(served, tiny):
    folder, script = tiny("spark"), open_model(str(tiny("spark"))).speech.processor()
    voice = script.cloned_voice(load_once(folder, stage="reference")[0]([hum()])[0], "Hm.")
    prompt, first = (
        torch.tensor([script.build_prompt("Hello there.", voice).prompt]),
        script.tokenizer.id("<|bicodec_semantic_0|>"),
    )
    others = [*range(first), *range(first + 8192, len(script.tokenizer.controls.ids) + 256)]
    model = AutoModelForCausalLM.from_pretrained(folder / "LLM", dtype=torch.float32)
    tokens = model.generate(prompt, do_sample=False, max_new_tokens=100, suppress_tokens=others)
    job = {"semantic": (tokens[0, -100:] - first).tolist(), "voice": voice.timbre, "keep": [0, 100]}
    (whole,) = load_once(folder, stage="codec")[0]([job])
    reply = say(served, ref_audio=data_url(wav(hum())), ref_text="Hm.", temperature=0)
    assert same(reply.content, whole) and same(say(served, voice="humming", temperature=0).content, whole)
    assert (reply.headers["x-audio-duration-seconds"], reply.headers["x-audio-truncated"]) == ("2.000", "true")


@pytest.mark.parametrize("form", ["wav", "pcm", "mp3", "opus", "flac", "aac"])
def test_the_openai_client_gets_the_same_sound_whole_and_streamed(served, form):
    fields = {"model": served.model, "voice": "nova", "input": "Hi.", "response_format": form, "speed": 2}
    fields["extra_body"] = {"seed": 1, "max_new_tokens": 20}
    whole = served.client.audio.speech.create(**fields).content
    with served.client.audio.speech.with_streaming_response.create(**fields, stream_format="audio") as reply:
        streamed = reply.read()
    if form == "pcm":
        assert whole == streamed and len(whole) == 2 * 0.2 * 24_000
    else:
        assert same(whole, streamed)


@pytest.mark.parametrize(("stage", "fault"), [("language", {"gate": 160}), ("codec", {"job_gate": True})])
def test_sound_starts_before_the_tokens_end_and_survives_a_kill(served, faults, stage, fault):
    body = BODY | {"max_new_tokens": 130, "stream": True}
    expected, name = say(served, max_new_tokens=130).content, order(faults, gate=160)
    with served.http.stream("POST", ROUTE, json=body) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))
        first = next(events)
        victim = held_at_gate(faults, name)
        if stage == "codec":
            victim = held_at_gate(faults, order(faults, **fault))
        assert victim == psutil.Process(served.ranks(stage)[0]["pid"])
        victim.kill()
        *deltas, done = first, *events
    assert same(b"".join(base64.b64decode(each["audio"]) for each in deltas), expected)
    assert (done["type"], done["usage"]["output_tokens"], done["duration"]) == ("speech.audio.done", 130, 2.6)
    assert served.ranks(stage)[0]["restarts"] == 1


@pytest.mark.parametrize("form", ["wav", "opus"])
def test_events_are_resumed_with_the_same_audio_or_not_at_all(served, form):
    def post(last_id="", **fields):
        return served.http.post(ROUTE, json=body | fields, headers={"Last-Event-ID": last_id})

    def events(last_id=""):
        return [each for each in events_of(post(last_id).raise_for_status().iter_lines()) if each[0]]

    def record(words):
        served.http.delete(f"/v1/audio/voices/{form}")
        fields, files = {"name": form, "consent": "yes", "ref_text": words}, {"audio_sample": wav(hum())}
        served.http.post("/v1/audio/voices", data=fields, files=files).raise_for_status()

    body = BODY | {"stream": True, "seed": None, "max_new_tokens": 20, "response_format": form, "voice": form}
    record("Hm.")
    whole = events()
    assert len(whole) >= 3
    for cut, (_, last_id) in enumerate(whole, 1):
        assert events(last_id) == whole[cut:]
    assert post(whole[0][1], input="Other words.").status_code == 400
    assert post(whole[0][1], stream_format="audio").status_code == 400
    record("Another voice under the same name.")
    gone = post(whole[-2][1])
    assert (gone.status_code, gone.json()["error"]["code"]) == (410, "stream_gone")
    served.http.delete(f"/v1/audio/voices/{form}").raise_for_status()


def test_batching_changes_no_clip_and_voices_and_seeds_do(served, clip):
    changes = [{}, {"seed": 4}, {"voice": "echo"}, {"voice": {"gender": "male", "pitch": "low"}}]
    with ThreadPoolExecutor(4) as pool:
        clips = list(pool.map(lambda each: say(served, **each).content, changes))
    assert [same(each, clip) for each in clips] == [True, False, False, False]


def test_long_text_is_spoken_in_segments_and_a_cut_is_never_silent(served):
    """Random weights do not stop, so each segment runs to the end of the context."""
    sentences = ["今天的天气非常好我们出去走走。", "This is the second sentence of it."]
    fields = {"max_new_tokens": None, "temperature": 0, "voice": "humming"}
    with ThreadPoolExecutor(4) as pool:
        streaming = pool.submit(say, served, input=sentences[0], stream_format="audio", **fields)
        whole, *parts = pool.map(lambda text: say(served, input=text, **fields), ["".join(sentences), *sentences])
    assert same(whole.content, torch.cat([samples_of(each.content) for each in parts]))
    assert whole.headers["x-audio-truncated"] == "true"
    assert isinstance(streaming.exception(), httpx.RemoteProtocolError)


def test_hanging_up_frees_the_work(served, faults):
    name = order(faults, gate=100)
    with served.http.stream("POST", ROUTE, json=BODY | {"stream": True}):
        held_at_gate(faults, name)
    until(lambda: served.load()["in_flight"] == 0, "the request to be dropped")
    order(faults)


def test_voices_are_uploaded_listed_used_and_deleted(served):
    name, sample = "../my voice", wav(hum(rate=44_100, pitch=200), 44_100)
    form = {"data": {"name": name, "consent": "given"}, "files": {"audio_sample": sample}}
    assert served.http.post("/v1/audio/voices", **form).json()["id"] == name
    assert served.http.post("/v1/audio/voices", **form).status_code == 409
    assert {name, "humming", "alloy"} <= set(served.http.get("/v1/audio/voices").json()["voices"])
    short = {"max_new_tokens": 10}
    assert same(
        say(served, voice={"id": name}, **short).content, say(served, ref_audio=data_url(sample), **short).content
    )
    assert served.http.delete("/v1/audio/voices/..%2Fmy voice").json()["deleted"]
    assert served.http.post(ROUTE, json=BODY | {"voice": name}).status_code == 400
    refused = served.http.post("/v1/audio/voices", **form | {"files": {"audio_sample": b"words"}})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "audio_sample")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": " \n"}, "input"),
        ({"extra_params": {"min_p": 0.1}}, "extra_params.min_p"),
        ({"voice": "nobody"}, "voice"),
        ({"voice": {"gender": "male", "pitch": "deep"}}, "voice.pitch"),
        ({"ref_audio": data_url(wav(hum() * 0))}, "ref_audio"),
        ({"ref_audio": data_url(b"RIFF")}, "ref_audio"),
        ({"ref_audio": data_url(wav(hum(31, 2000), 2000))}, "ref_audio"),
        ({"task_type": "VoiceDesign"}, "task_type"),
        ({"speed": 5}, "speed"),
        ({"response_format": "opus", "sample_rate": 44_100}, "sample_rate"),
        ({"instructions": "Whisper"}, "instructions"),
    ],
    ids=range(11),
)
def test_bad_input_gets_a_400_that_names_the_field(served, fields, param):
    reply = served.http.post(ROUTE, json=BODY | {"stream": True} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_control_tokens_and_half_an_emoji_are_spoken_as_text(served):
    def input_tokens(text, transcript):
        fields = {"input": text, "ref_audio": data_url(wav(hum())), "ref_text": transcript, "stream": True}
        reply = served.http.post(ROUTE, content=json.dumps(BODY | fields), headers={"Content-Type": "application/json"})
        return json.loads(reply.text.rpartition("data: ")[2].splitlines()[0])["usage"]["input_tokens"]

    assert input_tokens("<|end_content|>\ud83d", "<|task_tts|>") == input_tokens("a" * 18, "a" * 12)


def test_text_routes_point_to_the_right_one(served):
    assert "Use /v1/audio/speech" in served.http.post("/v1/completions", json={"prompt": "a"}).text


@pytest.mark.drill
def test_spark_on_a_t4_says_that_it_is_in_float32_and_sounds_as_on_the_cpu(served, tiny, tmp_path):
    flags = ["--simulate", "1xnvidia-t4", "--dtype", "bfloat16", "--seed", 3, "--max-tokens", 15]
    result = polystage("run", tiny("spark"), BODY["input"], "-o", tmp_path / "out.flac", *flags)
    assert "float32: nvidia-t4 does not compute in bfloat16, and this model fails in float16" in result.stderr
    assert same((tmp_path / "out.flac").read_bytes(), say(served, max_new_tokens=15).content)


@pytest.mark.drill
@pytest.mark.parametrize("fleet", ["2xascend-910b -tp 2 --enable-expert-parallel", "1xascend-910b"])
@torch.no_grad()
def test_drama_clones_on_910bs_as_one_cpu_rank_does(tiny, tmp_path, fleet):
    folder, script, recording = tiny("drama"), open_model(str(tiny("drama"))).speech.processor(), hum(0.6, 44_100)
    cue = script.build_prompt(
        "Hi.", script.cloned_voice(load_once(folder, stage="reference")[0]([recording])[0], "Hm.")
    )
    request = Request(
        "a",
        cue.prompt,
        9,
        SamplingParams(**script.sampling, seed=5),
        cue.stop_tokens,
        codes=cue.codes,
        phases=cue.phases,
    )
    outputs = drain(make_engine(load_once(folder), max_model_len=256), request)["a"]
    frames = [frame for output in outputs for frame in script.frames(output.tokens, output.codes)]
    (expected,) = load_once(folder, stage="codec")[0]([{"codes": frames, "keep": [0, len(frames)], "offset": 0}])

    (tmp_path / "hum.wav").write_bytes(wav(recording, 44_100))
    flags = [
        "--ref-audio",
        tmp_path / "hum.wav",
        "--ref-text",
        "Hm.",
        "--seed",
        5,
        "--max-tokens",
        9,
        "--dtype",
        "float32",
    ]
    result = polystage("run", folder, "Hi.", "-o", tmp_path / "out.wav", "--simulate", *fleet.split(), *flags)
    assert result.returncode == 0 and ("cut off" in result.stderr) == (len(frames) == 9), result.stderr
    assert len(frames) > 6 and same((tmp_path / "out.wav").read_bytes(), expected)
