"""``polystage batch`` on an embedded Ray, killed and run again."""

import av
import pytest

from tests.support.batches import completion, line, rows, tokens_of
from tests.support.engines import prompt
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.processes import BIN, Tree, clean_environment, polystage, until
from tests.support.tiny import expected_text, greedy, reference
from tests.support.tiny_speech import samples_of
from tests.support.tiny_video import PROMPT

pytestmark = pytest.mark.drill


def test_killed_and_run_again_it_does_each_line_once(tiny, tmp_path):
    source, output, path = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "models.yaml"
    models = ", ".join(f"{{model: {tiny(name)}, served_model_name: {name}}}" for name in ("llama", "spark", "helios"))
    path.write_text(f"version: 1\nmodels: [{models}]")
    lines = [line("video", "/v1/videos", prompt=PROMPT, size="64x64", num_frames=100, seed=7)]
    lines += [line("clip", "/v1/audio/speech", input="Hello.", response_format="wav", max_new_tokens=20)]
    lines += [
        line("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=5, temperature=0)
    ]
    lines += ["", "not JSON", line("stranger", model="gpt-4", prompt="a")]
    lines += [completion(f"r{n}", prompt(5 + n), 4) for n in range(20)]
    source.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    arguments = ["batch", path, "-i", source, "-o", output, "--no-warm-spares", "--threads-per-rank", 1]
    arguments += ["--hang-timeout", 300, "--state-dir", tmp_path / "state", "--log-file", tmp_path / "log"]

    environment, gate = clean_environment(with_faults(tmp_path)), order(tmp_path, chunk_gate=3)
    with Tree([BIN / "polystage", *arguments], environment) as first:
        first.expect("0 of 25 requests")
        held_at_gate(tmp_path, gate)
        until(
            lambda: (
                output.read_text().count("\n") == 24
                and list(tmp_path.glob("out-files/.jobs/*/*/state-2*"))
                + list(tmp_path.glob("out-files/.jobs/*/*/state-3*"))
            ),
            "all but the video",
        )
        assert "Another batch is writing" in polystage(*arguments).stderr
    kept = output.read_text().splitlines(keepends=True)[:10]
    output.write_text("".join(kept) + '{"id":"batch_req_1')
    (tmp_path / "log").unlink()

    second = polystage(*arguments)
    assert second.returncode == 0 and "all 25 requests, of which 2 failed" in second.stderr, second.stderr
    found, model = rows(output.read_text()), reference(tiny("llama"))
    assert output.read_text().startswith("".join(kept)) and len(found) == 25
    assert [tokens_of(found[f"r{n}"]) for n in range(20)] == [greedy(model, prompt(5 + n), 4) for n in range(20)]
    chat, clip, video = (found[name]["response"]["body"] for name in ("chat", "clip", "video"))
    assert chat["choices"][0]["message"]["content"] == expected_text(tiny("llama"), "Hi", 5)
    assert len(samples_of((tmp_path / clip["path"]).read_bytes())) == pytest.approx(clip["duration"] * 16_000, abs=1)
    assert (
        av.open(tmp_path / video["path"]).streams.video[0].frames == 100
        and len(list(tmp_path.glob("out-files/*"))) == 2
    )
    assert (tmp_path / "log").read_text().count("event=left model=helios stage=denoiser") <= 2, "of its four chunks"
    assert found[None]["error"]["line"] == 5 and found["stranger"]["response"]["status_code"] == 404

    third = polystage(*arguments)
    assert third.returncode == 0 and "planning" not in third.stderr and rows(output.read_text()) == found
