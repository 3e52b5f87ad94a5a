"""What a plan says of dispatch, and the memory that it allows for it."""

import pytest

from tests.support.plans import LLAMA_8B, config_only, hosts, plan_on

MOE = LLAMA_8B | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 1}
MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 64}
GATHER = "all-gather and reduce-scatter"
_UP_TO = "while no group has more than {} in a step".format


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = config_only(tmp_path_factory.mktemp("moe"), MOE)

    def plan(card, data, tensor=1, **options):
        layout = {"data_parallel_size": data, "tensor_parallel_size": tensor, "enable_expert_parallel": True}
        fleet = f"{data * tensor}x{card}" if card else hosts(data * tensor)
        return plan_on(folder, fleet, max_model_len=2048, max_num_seqs=2, **layout, **options)

    return plan


@pytest.mark.parametrize(
    ("card", "data", "options", "words"),
    [
        (None, 2, {}, f"{GATHER} {_UP_TO(16)}, by all-to-all beyond that."),
        ("ascend-910b", 2, {}, f"{GATHER}."),
        # A row of 8 KiB may go to 8 experts on each of 16 ranks, and the buffer must hold that twice, and 4 MiB.
        (
            "ascend-910b",
            16,
            {},
            f"MC2 {_UP_TO(98)}, by {GATHER} beyond that. With HCCL_BUFFSIZE=516, MC2 would take steps of up to 256.",
        ),
        ("ascend-910b", 16, {"all2all_backend": "allgather_reducescatter"}, f"{GATHER}."),
    ],
)
def test_the_plan_names_the_method_for_each_size_of_step(planned, monkeypatch, card, data, options, words):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    assert f"In stage language, tokens reach their experts by {words}" in planned(card, data, **options).notes


def test_larger_buffers_are_planned_for_and_reach_the_ranks(planned, monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    before = planned("ascend-910b", 16).main
    monkeypatch.setenv("HCCL_BUFFSIZE", "516")
    after = planned("ascend-910b", 16).main
    assert after.dispatch.endswith(f"MC2 {_UP_TO(256)}, by {GATHER} beyond that.")
    assert after.environment["HCCL_BUFFSIZE"] == "516" and "HCCL_BUFFSIZE" not in before.environment
    assert after.ranks[0].activations - before.ranks[0].activations == 2 * 2 * (516 - 200) << 20


def test_activations_allow_for_every_groups_rows_but_do_not_grow_with_them(planned):
    two, many = (planned("ascend-910b", data).main.ranks[0].activations for data in (2, 16))
    copies = 2048 * 8 * 4096 * 2  # of one group's rows, one for each choice
    assert two > 2 * 2 * copies and two < many < 2 * two
