import numpy as np
import pytest
import torch

from polystage.models.checkpoint.weights import Checkpoint
from polystage.models.layers.expert_map import ExpertMap
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.platforms.collectives import Mesh
from polystage.platforms.cpu.replay import KernelReplayer
from polystage.platforms.eplb_config import EplbConfig
from polystage.platforms.parallel_config import ParallelConfig
from tests.support.engines import CPU, kernels_of

PLACEMENT = np.array([0, 1, 2, 0, 3, 0])


def placed(rank=0, back_end="cpu"):
    kernels = kernels_of(back_end)
    mesh = Mesh.unconnected(
        ParallelConfig(data=3, expert_parallel=True, eplb=EplbConfig(num_redundant_experts=2)), rank
    )
    builder = WeightBuilder(Checkpoint(None, torch.float32), ModelContext(CPU, torch.float32, kernels, mesh))
    slots = ExpertMap(builder / "model.layers.12.mlp", 4)
    slots.place(PLACEMENT)
    slots.counts = torch.zeros(4)
    return slots, mesh


@pytest.mark.parametrize("back_end", ["cpu", "reference"])
@pytest.mark.parametrize("rows", [6, 600])
def test_rows_share_an_experts_copies_and_only_real_ones_are_counted(rows, back_end):
    (slots, mesh), ids = placed(0, back_end), torch.tensor([[3, 0]], dtype=torch.int32).repeat(rows, 1)
    with mesh.rows.agreed((), real=rows - 2):
        found = np.bincount(slots(ids).flatten())
    assert abs(found - np.array([1, 0, 0, 1, 3, 1]) * rows // 3).max() <= rows // 256
    assert slots.counts.tolist() == [rows - 2, 0, 0, rows - 2] and slots.layer == 12


def test_attention_groups_with_one_row_each_choose_different_copies():
    assert sorted(int(placed(rank)[0](torch.tensor([[0]]))) for rank in range(3)) == [0, 3, 5]


def test_the_cpus_replay_counts_its_new_rows_and_follows_a_new_placement():
    (slots, mesh), replayer, runs = placed(), KernelReplayer(), []
    ids, rows = torch.tensor([[1], [2]]), torch.empty(2)

    def step():
        return replayer(lambda: (runs.append(1), slots(ids))[1], slots, [rows]).flatten().tolist()

    assert [step(), step(), step()] == [[1, 2]] * 3
    ids[0] = 3
    slots.place(PLACEMENT[::-1].copy())
    with mesh.rows.agreed((), real=1):
        assert step() == [1, 3]
    assert slots.counts.tolist() == [0, 3, 3, 1] and len(runs) == 2
