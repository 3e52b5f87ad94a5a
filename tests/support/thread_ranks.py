"""The ranks of a tensor-parallel group as threads of the test's own process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from polystage.models.registry import open_model
from polystage.models.scope import Site
from polystage.platforms.collectives import Group, Mesh
from tests.support.engines import CPU, kernels_of, prompt
from tests.support.logits import logits_in_steps

PROMPTS = [prompt(length, seed) for seed, length in enumerate((21, 4))]
STEPS = [(19, 1), (1, 2), (1, 0), (0, 1)]


class ThreadGroup(Group):
    def __init__(self, rank, shared, barrier):
        super().__init__(rank, len(shared))
        self._shared, self._barrier = shared, barrier
        self.reductions = 0

    def all_gather(self, x):
        self._shared[self.rank] = x
        self._barrier.wait()
        every = torch.stack(self._shared)
        self._barrier.wait()
        return every

    def all_reduce(self, x):
        self.reductions += 1
        return self.all_gather(x).sum(0)


def load_ranks(folder, back_end, weights, ranks=1, whole_experts=False, dtype=torch.float32):
    stage = open_model(str(folder)).stages["language"]
    stage.check()
    shared, barrier = [None] * ranks, threading.Barrier(ranks, timeout=120)
    meshes = [Mesh(ThreadGroup(rank, shared, barrier), whole_experts) for rank in range(ranks)]
    loaded = [stage.build(Site(CPU, dtype, kernels_of(back_end), mesh, weights)) for mesh in meshes]
    for _, scope in loaded:
        scope.load()
    return loaded


def logits_of(loaded):
    """The first rank's, for ``PROMPTS``."""
    with ThreadPoolExecutor(len(loaded)) as pool:
        first, *_ = pool.map(lambda each: logits_in_steps(each, PROMPTS, STEPS), loaded)
    return first


def assert_near(actual, expected, tolerance=5e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def rehearse(folder, weights, back_end="reference", mesh=None):
    """One rank's declarations, on the meta device."""
    dtype = torch.float32 if back_end == "cpu" else torch.bfloat16
    site = Site(torch.device("meta"), dtype, kernels_of(back_end), mesh or Mesh(), weights)
    return open_model(str(folder)).stages["language"].build(site)
