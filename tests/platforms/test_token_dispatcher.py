"""Rows on their way to experts and back, with ranks as threads."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from polystage.platforms import token_dispatcher
from polystage.platforms.ascend import mc2
from polystage.platforms.collectives import Group
from polystage.platforms.dispatch import DispatchConfig
from polystage.platforms.errors import PolystageError
from polystage.platforms.kernels import Kernels
from polystage.platforms.selfcheck import CheckConfig, verified_dispatch
from polystage.platforms.simulator import npu_dispatch
from tests.support.dispatch import Layer
from tests.support.engines import CPU, kernels_of
from tests.support.thread_ranks import ThreadGroup, in_thread, results, thread_meshes

LAYER = Layer()
GATHER, ALL_TO_ALL = DispatchConfig(), DispatchConfig(all_to_all=True, small_step=0)
IN_ORDER = [replace(each, ordered=True) for each in (GATHER, ALL_TO_ALL)]
every_method = pytest.mark.parametrize("config", [GATHER, ALL_TO_ALL, *IN_ORDER], ids=["ag", "a2a", "ag=", "a2a="])


def step(config, tensor, groups, shared=False, placement=None):
    """Each group's result for its rows. A shared expert triples a row."""
    kernels = replace(kernels_of("cpu"), dispatch=config)

    def run(mesh):
        dispatcher = LAYER.dispatcher(kernels, mesh, placement=placement)
        with mesh.rows.agreed([len(each[0]) for each in groups]):
            return dispatcher(*groups[mesh.data.rank], (lambda x: x * (3 / tensor)) if shared else None)

    got = results([in_thread(run, mesh) for mesh in thread_meshes(len(groups), tensor, whole_experts=True)])
    for rank, each in enumerate(got):
        torch.testing.assert_close(each, got[rank - rank % tensor], rtol=0, atol=0, equal_nan=True)
    return got[::tensor]


@every_method
@pytest.mark.parametrize(
    ("tensor", "counts", "shared", "in_a_round"),
    [(1, (40, 1, 5), False, 1000), (2, (1, 9), True, 1000), (2, (11, 1, 4), False, 12), (3, (2, 13), True, 12)],
)
def test_uneven_groups_and_experts_match_float64(monkeypatch, config, tensor, counts, shared, in_a_round):
    monkeypatch.setattr(token_dispatcher, "ROWS_IN_A_ROUND", in_a_round)
    monkeypatch.setattr(token_dispatcher, "ROWS_AT_ONCE", in_a_round // 3)
    groups = [LAYER.rows(count, seed) for seed, count in enumerate(counts)]
    for got, routed in zip(step(config, tensor, groups, shared), groups, strict=True):
        assert LAYER.miss(got - 3 * shared * routed[0], *routed) < 1e-5


def test_bits_depend_on_neither_batch_nor_group_nor_method_nor_copy():
    own, other = LAYER.rows(9, 0), LAYER.rows(20, 1)
    (wanted, _) = step(IN_ORDER[0], 2, [own, other], shared=True)
    behind = [torch.cat(each) for each in zip(other, own, strict=True)]
    placement = [6, 2, 0, 5, 3, 1, 4, 2, 0, 6]

    def moved(routed, pick):
        slots = [pick(slot for slot, held in enumerate(placement) if held == each) for each in range(LAYER.experts)]
        return routed[0], torch.tensor(slots)[routed[1]], routed[2]

    for config in IN_ORDER:
        assert step(config, 2, [other, other, behind], shared=True)[2][20:].equal(wanted)
        for pick in (min, max):
            assert step(config, 2, [moved(other, pick), moved(own, pick)], True, placement)[1].equal(wanted)
            assert step(config, 2, [moved(own, pick)], True, placement)[0].equal(wanted)
    assert not step(GATHER, 2, [moved(own, max)], True, placement)[0].equal(wanted)


@every_method
def test_a_row_that_is_not_finite_harms_no_other(config):
    groups = [LAYER.rows(4, 0), LAYER.rows(1, 1)]
    wanted = step(config, 2, groups)[0]
    for x, _, weights in groups:
        x[0], weights[0] = math.inf, math.nan
    assert step(config, 2, groups)[0][1:].equal(wanted[1:])


@pytest.mark.parametrize("config", [ALL_TO_ALL, IN_ORDER[1]])
def test_a_row_goes_once_to_each_rank_that_has_any_of_its_experts(monkeypatch, config):
    sends = {}

    def noting(self, x, sent, received, carry=ThreadGroup.all_to_all):
        if x.shape[1] > LAYER.hidden:  # rows travel with their choices
            sends[self.rank] = list(sent)
        return carry(self, x, sent, received)

    monkeypatch.setattr(ThreadGroup, "all_to_all", noting)
    x, _, weights = LAYER.rows(2, 0)
    # The four ranks have experts 0 and 1, 2 and 3, 4 and 5, and 6.
    step(
        config, 2, [(x, torch.tensor([[0, 1, 6], [4, 2, 3]]), weights), (x[:1], torch.tensor([[5, 4, 0]]), weights[:1])]
    )
    assert sends == {0: [1, 0, 0, 1], 1: [0, 1, 1, 0], 2: [1, 0, 1, 0], 3: [0, 0, 0, 0]}


@pytest.mark.parametrize(
    ("a3", "tensor", "counts", "shared"), [(False, 8, (11, 1), True), (True, 2, (1, 5), False), (True, 3, (4, 2), True)]
)
def test_mc2_takes_each_tensor_parallel_ranks_run_of_rows(monkeypatch, a3, tensor, counts, shared):
    """The simulator's operators, on the host. Ranks have unequal numbers of experts, and some have no rows."""
    layer, meshes = Layer(19, 3, 1024 if a3 else 64, torch.float16), thread_meshes(len(counts), tensor)
    groups, config = [layer.rows(count, seed) for seed, count in enumerate(counts)], mc2.dispatch_config(a3)
    dispatch = mock.Mock(wraps=npu_dispatch.npu_moe_distribute_dispatch_v2)
    monkeypatch.setattr(npu_dispatch, "npu_moe_distribute_dispatch_v2", dispatch)
    monkeypatch.setattr(mc2, "extension", lambda: npu_dispatch)
    for rank, mesh in enumerate(meshes):
        monkeypatch.setitem(npu_dispatch.COMMUNICATORS, str(rank), npu_dispatch.Communicator(mesh.experts, a3))

    def run(rank, mesh):
        fused, routed = replace(config.fused, communicator=str(rank), rank=rank), groups[mesh.data.rank]
        dispatcher = layer.dispatcher(Kernels(dispatch=replace(config, fused=fused)), mesh)
        with mesh.rows.agreed(counts):
            got = dispatcher(*routed, (lambda x: x / tensor) if shared else None)
        return layer.miss(got.double() - shared * routed[0], *routed)

    assert all(miss < 1e-2 for miss in results([in_thread(run, *each) for each in enumerate(meshes)]))
    sent = [len(call.args[0]) for call in dispatch.call_args_list]
    assert sent == [math.ceil(max(counts) / tensor)] * len(meshes)


def checked(kernels):
    config = CheckConfig(CPU, torch.float32, torch.float32, 32)
    meshes = thread_meshes(2, 2)
    return results(
        [in_thread(verified_dispatch, each, mesh, config, None) for each, mesh in zip(kernels, meshes, strict=True)]
    )


def test_ranks_give_up_a_method_together():
    sound = kernels_of("cpu")
    assert checked([sound] * 4) == [(sound, [])] * 4
    assert {each.dispatch for each, _ in checked([sound] * 3 + [replace(sound, dispatch=GATHER)])} == {GATHER}


@pytest.mark.parametrize(("collective", "words"), [("reduce_scatter", "reduce-scatter"), ("all_to_all", "all-to-all")])
def test_a_wrong_collective_is_found_before_loading(monkeypatch, collective, words):
    sound = getattr(ThreadGroup, collective)

    def wrong(self, x, *splits):
        got = sound(self, x, *splits)
        return Group.reduce_scatter(self, x) if not splits else got * 2 if x.shape[1] == 64 else got

    monkeypatch.setattr(ThreadGroup, collective, wrong)
    with pytest.raises(PolystageError, match=f"{words} among the ranks gave a wrong result"):
        checked([kernels_of("cpu")] * 4)
