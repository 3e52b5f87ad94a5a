"""Pipelines of a tower and a decoder, through real Ray and HTTP."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image, ImageDraw
from transformers import AutoTokenizer

from tests.support.faults import held_at_gate, order, with_faults
from tests.support.processes import Served, polystage, until
from tests.support.streams import Stream, events_of
from tests.support.tiny_vision import SMOLVLM, chat, data_url, picture, reference_answer, reference_inputs

DEPLOYMENT = """
version: 1
models:
  - model: {folder}
    dtype: float32
    max_num_batched_tokens: 13
    max_num_seqs: 4
    warm_spares: false
    stages: {stages}
"""


def deployment(folder, tmp_path, stages):
    (tmp_path / "deployment.yaml").write_text(DEPLOYMENT.format(folder=folder, stages=stages))
    return tmp_path / "deployment.yaml"


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def served(tiny, faults):
    path = deployment(tiny("glm"), faults, "{language: {tensor_parallel_size: 2}, vision: {cards: [1]}}")
    with Served(path, "--simulate", "2xascend-910b", env=with_faults(faults)) as server:
        yield server.ready()


@pytest.fixture
def ask(served, tiny):
    """Starts a stream. Returns a function that waits for it and checks it against transformers."""

    def start(*parts):
        prompt, tokens = reference_answer(tiny("glm"), reference_inputs(tiny("glm"), *parts), 10)
        stream = Stream(served, messages=chat(*parts), max_tokens=10, temperature=0)

        def check():
            assert (stream.result()[0], stream.result()[3]) == (tokens, len(prompt))

        return check

    return start


def encoded_so_far(served):
    return served.stage("vision")["finished"]


def test_ready_means_that_a_picture_and_a_text_have_been_answered(served):
    assert (encoded_so_far(served), served.stage()["finished"]) == (1, 2)


def test_the_tower_is_on_the_card_of_the_second_rank(served):
    (tower,), (first, second) = served.ranks("vision"), served.ranks()
    assert (first["device"], second["device"], tower["device"]) == ("ascend:0", "ascend:1", "ascend:1")
    assert (first["shares_with"], second["shares_with"], tower["shares_with"]) == ([], ["vision"], ["language"])
    both = sum(rank[part] for rank in (tower, second) for part in ("weights", "cache", "activations", "reserve"))
    assert tower["headroom"] == second["headroom"] == second["capacity"] - both


def test_text_one_picture_and_several_at_once_and_a_repeated_picture_is_encoded_once(served, ask):
    before, one, other = encoded_so_far(served), picture(150, 90), picture(60, 200, 1)
    for check in [ask("Hello"), ask(one, "What is it?"), ask("Is", one, "like", other, one, "?")]:
        check()
    ask("And <this>?", other)()
    assert encoded_so_far(served) == before + 2


@pytest.mark.parametrize(
    ("part", "param", "words"),
    [
        ({"type": "image_url", "image_url": {"url": data_url(b"GIF89a")}}, "messages[0].content[1]", "corrupt"),
        ({"type": "video_url", "video_url": data_url(b"words")}, "messages[0].content[1]", "not a video"),
        ({"type": "image_url", "image_url": {}}, "messages[0].content[1].image_url.url", "required"),
        ({"type": "input_audio"}, "messages[0].content[1]", "input_audio"),
        (picture(402, 2), "messages[0].content[1]", "200 times"),
    ],
    ids=range(5),
)
def test_a_bad_part_gets_a_400_before_any_stream(served, part, param, words):
    reply = served.http.post("/v1/chat/completions", json={"messages": chat("See", part), "stream": True})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param) and words in reply.text


def test_an_enormous_or_deeply_nested_body_is_refused(served):
    assert served.http.post("/v1/chat/completions", content=b" " * (129 << 20)).status_code == 413
    nested = functools.reduce(lambda inner, _: {"a": inner}, range(200), {})
    reply = served.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "name": nested}]})
    assert reply.status_code == 400 and "64 deep" in reply.json()["error"]["message"]


def test_a_url_may_not_lead_back_to_the_server(served):
    part = {"type": "image_url", "image_url": {"url": f"{served.url}/live"}}
    assert "private address" in served.http.post("/v1/chat/completions", json={"messages": chat(part)}).text


def test_an_answer_about_a_picture_is_resumed_with_the_picture(served, tiny):
    """With logprobs, the rest is generated again."""
    parts = picture(56, 56, seed=77), "What is it?"
    body = {"messages": chat(*parts), "max_tokens": 10, "temperature": 0, "ignore_eos": True, "logprobs": True}

    def events(last_id):
        asked = body | {"stream": True, "return_token_ids": True}
        reply = served.http.post("/v1/chat/completions", json=asked, headers={"Last-Event-ID": last_id})
        return [(json.loads(data), event_id) for data, event_id in events_of(reply.iter_lines()) if event_id]

    first = events("")[0]
    tokens = [token for event, _ in (first, *events(first[1])) for token in event["choices"][0]["token_ids"]]
    assert tokens == reference_answer(tiny("glm"), reference_inputs(tiny("glm"), *parts), 10)[1]


def test_hanging_up_frees_the_towers_work(served, faults, ask):
    before, name = encoded_so_far(served), order(faults, job_gate=True)
    body = {"messages": chat(*(picture(56, 56, seed) for seed in range(10, 15))), "stream": True}
    with served.http.stream("POST", "/v1/chat/completions", json=body):
        held_at_gate(faults, name)
        assert served.stage("vision")["replicas"][0]["in_flight"] == 5
    until(lambda: served.stage("vision")["replicas"][0]["in_flight"] == 0, "the jobs to be dropped")
    order(faults)
    ask(picture(56, 56, 15))()
    assert encoded_so_far(served) == before + 1


def test_many_choices_of_a_picture_give_way_to_a_later_request(served, faults, tiny):
    parts, before, name = (picture(90, 90, 30), "What is it?"), encoded_so_far(served), order(faults, gate=60)
    _, expected = reference_answer(tiny("glm"), reference_inputs(tiny("glm"), *parts), 48)
    places, preempted = 4, served.metric("vllm:num_preemptions_total")
    many = {"messages": chat(*parts), "n": places, "max_tokens": 48, "temperature": 0, "ignore_eos": True}
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(served.http.post, "/v1/chat/completions", json=many | {"return_token_ids": True})
        held_at_gate(faults, name)
        late = Stream(served, messages=chat(picture(56, 56, 31)), max_tokens=1)
        until(lambda: served.stage()["replicas"][0]["in_flight"] == places + 1, "both to reach the decoder")
        order(faults)
    assert late.result() and served.metric("vllm:num_preemptions_total") == preempted + 1
    assert [each["token_ids"] for each in reply.result().json()["choices"]] == [expected] * places
    assert encoded_so_far(served) == before + 2


def test_killing_either_stage_leaves_the_other_running_and_the_answer_unchanged(served, faults, ask):
    ranks, name = [rank["pid"] for rank in served.ranks()], order(faults, job_gate=True)
    check = ask(picture(300, 300, 20), "What is it?")
    held_at_gate(faults, name).kill()
    until(lambda: served.health()["status"] == "restarting", "the death to be noticed")
    ask("Text needs no tower")()
    check()
    assert [rank["pid"] for rank in served.ranks()] == ranks and served.ranks("vision")[0]["restarts"] == 1

    tower, before, name = served.ranks("vision")[0]["pid"], encoded_so_far(served), order(faults, gate=24)
    check = ask(picture(300, 300, 21), "What is it?")
    held_at_gate(faults, name)
    psutil.Process(ranks[0]).kill()
    check()
    assert (served.settle(), served.ranks("vision")[0]["pid"], encoded_so_far(served)) == ([1, 1], tower, before + 1)


@pytest.mark.drill
def test_run_with_pictures_across_two_vendors(tiny, tmp_path):
    folder, images = tiny("glm"), [picture(300, 300), picture(90, 150, 1)]
    path = deployment(folder, tmp_path, "{language: {device: ascend}, vision: {device: nvidia}}")
    flags = ["--simulate", "1xascend-910b+1xnvidia-t4", "--temperature", 0, "--max-tokens", 10]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
        flags += ["--image", tmp_path / f"{number}.png"]
    result = polystage("run", path, "What are they?", *flags, "-o", tmp_path / "answer")
    assert result.returncode == 0 and "vision: 1 x nvidia-t4" in result.stderr, result.stderr
    _, tokens = reference_answer(folder, reference_inputs(folder, *images, "What are they?"), 10)
    assert (tmp_path / "answer").read_bytes().decode() == AutoTokenizer.from_pretrained(folder).decode(
        tokens, True
    ) + "\n"


@pytest.mark.drill
def test_smolvlm_names_what_is_drawn():
    with Served(SMOLVLM, "--no-warm-spares", "--mm-processor-kwargs", '{"do_image_splitting": false}') as server:
        server.ready()
        for shape, colour, name in (("ellipse", "red", "circle"), ("rectangle", "blue", "square")):
            getattr(ImageDraw.Draw(image := Image.new("RGB", (384, 384), "white")), shape)((96, 96, 288, 288), colour)
            for question, word in (("What shape is this?", name), (f"What color is the {name}?", colour)):
                asked = {"messages": chat(image, question), "temperature": 0, "max_tokens": 20}
                assert (
                    word
                    in server.client.chat.completions.create(model=SMOLVLM, **asked).choices[0].message.content.lower()
                )
