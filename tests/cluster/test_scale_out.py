"""Attention groups, a prefill stage and a drafter in one deployment, whose answers stay those of transformers."""

import contextlib
import itertools
import shutil
import uuid

import pytest
import torch
import transformers

from tests.support.disaggregation import deployment_file, in_mid_transfer, processes, transfers, wait_until_idle
from tests.support.drafters import write_target, write_with_mtp
from tests.support.engines import prompt
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.processes import Cluster, Served, until
from tests.support.real import TOKENS, expected_answers
from tests.support.streams import Stream
from tests.support.tiny import GRANITE, greedy, reference

pytestmark = pytest.mark.drill
GROUPS = {"data_parallel_size": 2, "enable_expert_parallel": True, "max_num_seqs": 2}
PREFILL = {"node": "third", "max_num_batched_tokens": 16, "max_num_seqs": 2}
DRAFTS = {"num_speculative_tokens": 2, "adaptive": False}
EPLB = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 2, "step_interval": 8, "window_size": 8}}
SETTINGS = {"dtype": "float32", "max_model_len": 512, "hang_timeout": 120, "warm_spares": False}


def request(tokens):
    return {"prompt": tokens, "max_tokens": TOKENS, "temperature": 0, "cache_salt": uuid.uuid4().hex}


def check_answers(server, prompts, expected):
    streams = [Stream(server, **request(each)) for each in prompts]
    assert [each.result()[0] for each in streams] == expected


def check_drafts(server):
    drafted, accepted = (server.metric(f"vllm:spec_decode_num_{each}_tokens_total") for each in ("draft", "accepted"))
    assert 0 < accepted < drafted


def check_death_in_mid_answer(server, folder, tokens, expected, rank):
    gate, stream = order(folder, gate=len(tokens) + TOKENS // 2), Stream(server, **request(tokens))
    assert held_at_gate(folder, gate) in processes(server, "language")
    until(lambda: stream.tokens, "the answer to begin")
    processes(server, "language")[rank].kill()
    order(folder)
    assert stream.result()[0] == expected
    wait_until_idle(server)


def check_transfers(server, folder, prompts, expected, middle):
    """Undisturbed, after a cut, and after a death on either side. ``middle`` is well within the first prompt."""
    before = transfers(server)
    check_answers(server, prompts, expected)
    assert transfers(server).since(before) == (len(prompts), 0, sum(map(len, prompts)) - len(prompts))

    order(folder, cut=middle)
    check_answers(server, prompts[:1], expected[:1])
    assert transfers(server).failures == 1

    for stage in ("prefill", "language"):
        with in_mid_transfer(server, folder, middle, **request(prompts[0])) as stream:
            processes(server, stage)[-1].kill()
        assert stream.result()[0] == expected[0]
        wait_until_idle(server)


def check_together(server, folder, prompts, expected, middle):
    check_transfers(server, folder, prompts, expected, middle)
    check_death_in_mid_answer(server, folder, prompts[0], expected[0], rank=0)
    check_answers(server, prompts, expected)
    check_drafts(server)
    assert [[rank["restarts"] for rank in server.ranks(each)] for each in ("prefill", "language")] == [[1], [2, 2]]


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [("deepseek-v3", "kunlun-p800", "ascend-910b"), ("ernie-moe", "ascend-910b", "kunlun-p800")],
)
def test_tiny_models_on_two_vendors_cards(tmp_path, name, prefill, decode):
    model = write_with_mtp(tmp_path / name, name, max_position_embeddings=512)
    prompts = [prompt(length, length) for length in (420, 300, 270)]
    target = reference(write_target(tmp_path / "target", name, max_position_embeddings=512))
    expected = [greedy(target, each, TOKENS) for each in prompts]
    stages = {"device": prefill, "max_num_batched_tokens": 128, "max_num_seqs": 2}, {"device": decode} | GROUPS
    settings = SETTINGS | EPLB | {"speculative_config": DRAFTS | {"method": "mtp"}}
    path = deployment_file(tmp_path, model, *stages, **settings)
    with Served(path, "--simulate", f"1x{prefill}+2x{decode}", env=with_faults(tmp_path)) as server:
        check_together(server.ready(), tmp_path, prompts, expected, middle=260)
        until(
            lambda: server.complete(prompts[2], 64) and server.metric("polystage_eplb_moves_total"), "experts to move"
        )
        check_answers(server, prompts, expected)


def write_bigram_drafter(folder, answers):
    """A Llama with Granite's vocabulary. Two times in three, it knows what follows a token of these answers."""
    width, pairs = 64, [pair for each in answers for pair in itertools.pairwise(each)]
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["vocab_size"] = transformers.AutoConfig.from_pretrained(GRANITE).vocab_size
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).requires_grad_(False)
    for table in (model.model.embed_tokens, model.lm_head):
        table.weight.zero_()
    for column, (token, following) in enumerate(pairs):
        model.model.embed_tokens.weight[token, column] = model.lm_head.weight[following, column] = float(column % 3 > 0)
    model.to(torch.bfloat16).save_pretrained(folder)
    shutil.copy(transformers.utils.cached_file(GRANITE, "tokenizer.json"), folder)
    return DRAFTS | {"model": str(folder)}


@contextlib.contextmanager
def granite_on_three_nodes(folder, prefill=None, decode=None, drafts=False):
    prompts, expected = expected_answers(GRANITE)
    drafter = write_bigram_drafter(folder / "draft", expected) if drafts else None
    settings = SETTINGS | {"speculative_config": drafter, "min_prefill_tokens": 16, "threads_per_rank": 1}
    path = deployment_file(folder, GRANITE, prefill, decode or {"max_num_seqs": 2}, **settings)
    with Cluster() as cluster:
        for name in ("head", "worker", "third"):
            cluster.add_node(name, num_cpus=1, env=with_faults(folder))
        with Served(path, "--address", cluster.address, "--api-server-count", 1, env=cluster.env) as server:
            nodes = [rank["node"] for stage in server.ready().plan()["stages"] for rank in stage["ranks"]]
            assert len(nodes) == len(set(nodes)) > 1
            yield server, prompts, expected


def test_the_real_granite_with_all_three(tmp_path):
    with granite_on_three_nodes(tmp_path, PREFILL, GROUPS, drafts=True) as (server, prompts, expected):
        check_together(server, tmp_path, prompts, expected, middle=48)


@pytest.mark.long
def test_the_real_granite_with_a_prefill_stage_alone(tmp_path):
    with granite_on_three_nodes(tmp_path, PREFILL) as (server, prompts, expected):
        check_transfers(server, tmp_path, prompts, expected, middle=48)


@pytest.mark.long
@pytest.mark.parametrize(
    ("decode", "drafts"), [(GROUPS, False), ({"tensor_parallel_size": 2}, True)], ids=["attention groups", "drafts"]
)
def test_the_real_granite_with_either_other_alone(tmp_path, decode, drafts):
    with granite_on_three_nodes(tmp_path, decode=decode, drafts=drafts) as (server, prompts, expected):
        check_answers(server, prompts, expected)
        if drafts:
            check_drafts(server)
        for rank in range(2):
            check_death_in_mid_answer(server, tmp_path, prompts[0], expected[0], rank)
        assert server.settle() == [2, 2]
