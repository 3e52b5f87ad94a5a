"""vLLM's flags that would change an answer are used or refused."""

import pytest

from polystage.cluster.cli.vllm_flags import translate
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError

OWN = {"--max-draft-tokens"}


def options_of(typed):
    (model, *flags), dropped = translate(typed.split(), OWN)
    assert (model, dropped) == ("m", [])
    return Options(**{flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)})


@pytest.mark.parametrize(
    "typed",
    [
        '--speculative-config {"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":4} m',
        'm --speculative_config={"model":"[ngram]","num_speculative_tokens":3}',
        "--speculative-config.method ngram m --speculative-config.num-speculative-tokens=3",
    ],
)
def test_ngram_speculation_is_our_own(typed):
    assert options_of(typed).speculative == Options(max_draft_tokens=3).speculative


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ('--speculative-config {"method":"suffix","num_speculative_tokens":3}', "suffix is not supported. Use mtp"),
        ("--speculative-config.method ngram", "needs num_speculative_tokens"),
        ("--speculative-config {method:ngram}", "not a JSON object"),
        ("--speculative-config.method ngram --max-draft-tokens 2", "both given"),
        ("--enable-force-include-usage", "include_usage"),
        ("--chat-template-content-format openai", "openai is not supported"),
        ("--reasoning-parser granite", "granite is not supported"),
        ("--structured-outputs-config.enable_in_reasoning true", "enable_in_reasoning"),
        ('--structured-outputs-config {"reasoning_parser":"hunyuan_a13b"}', "hunyuan_a13b"),
    ],
)
def test_what_would_change_answers_is_refused_with_a_remedy(typed, words):
    with pytest.raises(PolystageError, match=words):
        options_of(f"m {typed}")


def test_overrides_may_be_given_a_key_at_a_time():
    typed = 'm --hf-overrides {"a":1} --hf-overrides.rope_scaling.rope_type yarn --hf_overrides.rope_scaling.factor=4'
    kept, _ = translate(typed.split(), OWN)
    assert kept == ["m", "--hf-overrides", '{"a": 1, "rope_scaling": {"rope_type": "yarn", "factor": 4}}']


def test_a_commands_own_seed_stays_and_harmless_settings_go():
    typed = '--seed 1 --structured-outputs-config {"backend":"xgrammar","enable_in_reasoning":false} m'
    assert translate(typed.split(), {"--seed"}) == (["--seed", "1", "m"], ["--structured-outputs-config"])


@pytest.mark.parametrize(
    "typed",
    [
        "--tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3 --tokenizer-mode deepseek_v32",
        "--tool-call-parser kimi_k2 --reasoning-parser kimi_k2",
        "--tool-call-parser minimax_m2 --reasoning-parser minimax_m2_append_think",
        "--tool-call-parser openai --reasoning-parser openai_gptoss",
    ],
)
def test_the_parsers_of_the_families_that_we_read_are_dropped(typed):
    assert translate(["m", *typed.split()], OWN) == (["m"], typed.split()[::2])
