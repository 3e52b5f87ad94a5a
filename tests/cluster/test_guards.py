"""The key, the measure of a body, and vLLM's flags, with no server."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polystage.cluster.access import Access
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.gauge import JsonGauge
from polystage.cluster.vllm_flags import translate
from polystage.platforms.errors import PolystageError
from tests.support.processes import polystage


def test_keys_come_from_the_flag_or_the_environment_and_are_not_kept(monkeypatch):
    monkeypatch.setenv("POLYSTAGE_API_KEY", "secret\n")
    access, headers = Access.of(), ["Bearer secret", "bearer  secret", "secret", "Basic secret", "Bearer secre", "é"]
    assert [access.admits({"authorization": each}) for each in headers] == [True, True, False, False, False, False]
    assert "secret" not in repr(access) and not access.admits({})
    assert Access.of(["a", "b"]).admits({"authorization": "Bearer b"}) and Access.of("a") != access
    monkeypatch.setenv("POLYSTAGE_API_KEY", "")
    with pytest.raises(PolystageError, match="key is empty"):
        Access.of()


def test_an_open_server_beyond_loopback_is_warned_of():
    hosts = ["127.0.0.1", "::1", "localhost", "0.0.0.0", "::", "head.example"]
    assert [bool(Access().warning(host)) for host in hosts] == [False] * 3 + [True] * 3
    assert Access.of("key").warning("0.0.0.0") is None


def test_origins():
    expected = ("https://a.example", "http://b.example:8")
    assert (
        Access.of([], "https://a.example/, http://b.example:8")
        == Access.of([], json.dumps(expected))
        == Access((), expected)
    )
    with pytest.raises(PolystageError, match=r"has a\.example\. Give origins"):
        Access.of([], "a.example")


@given(st.integers(60, 68), st.text('[]{}"\\,: '), st.integers(1, 9))
def test_only_real_nesting_counts_however_a_body_is_cut(depth, text, size):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    data, gauge, refused = json.dumps(value).encode(), JsonGauge(), False
    try:
        for start in range(0, len(data), size):
            gauge.add(data[start : start + size])
    except ApiError:
        refused = True
    assert refused == (depth > 64)


@pytest.mark.parametrize(
    ("typed", "kept", "dropped"),
    [
        ("m --enforce-eager --port 1", "m --port 1", "--enforce-eager"),
        (
            "--block-size 128 --swap-space=1 m --no-async-scheduling",
            "m",
            "--block-size --swap-space --no-async-scheduling",
        ),
        ("--port=1 --model m --max_model_len 32K", "m --port=1 --max-model-len 32768", ""),
        ("m --compilation-config.level 3 --max-model-len -1", "m", "--compilation-config"),
        ("m --quantization awq --tool-call-parser hermes --api-key k", "m", "--tool-call-parser --api-key"),
        ("m --unknown 1 -- --omni", "m --unknown 1 -- --omni", ""),
    ],
)
def test_vllms_flags_carry_over(typed, kept, dropped):
    assert translate(typed.split(), {"--port", "--max-model-len", "--quantization"}) == (kept.split(), dropped.split())


@pytest.mark.parametrize("flag", ["--lora-modules a=b", "--kv-cache-dtype fp8", "--tool-call-parser pythonic"])
def test_those_that_would_change_answers_are_refused_by_name(flag):
    result = polystage("serve", "model", *flag.split())
    assert result.returncode == 1 and result.stderr.startswith(f"polystage: {flag.split()[0]} ")
