"""The ranks of a replica as threads of the test's own process."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from polystage.actors.protocol import wire
from polystage.engine.model_runner import ModelRunner
from polystage.engine.token_engine import TokenEngine, follow_driver
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.collectives import Group, Mesh
from tests.support.engines import CPU, kernels_of, prompt, small_limits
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

    def broadcast(self, x):
        return self.all_gather(x)[0]


def thread_groups(ranks):
    shared, barrier = [None] * ranks, threading.Barrier(ranks, timeout=120)
    return [ThreadGroup(rank, shared, barrier) for rank in range(ranks)]


class ThreadLink(queue.SimpleQueue):
    def send(self, x):
        self.put(x.clone())

    def receive(self, shape, dtype, device):
        x = self.get(timeout=120)
        assert (x.shape, x.dtype) == (shape, dtype)
        return x


@contextlib.contextmanager
def engine_on_ranks(stage, tensor=1, bounds=None, whole_experts=False, weights="expanded", **limits):
    """Rank 0's engine, with the others following it. ``bounds`` cut the layers into the parts of a pipeline."""
    bounds = bounds or (0, len(stage.spec.layers))
    parts, runners = len(bounds) - 1, []
    limits = small_limits(**{"steps_in_flight": parts} | limits)
    links = [[ThreadLink() if parts > 1 else None for _ in range(tensor)] for _ in range(parts)]
    for part in range(parts):
        for rank, group in enumerate(thread_groups(tensor)):
            place = range(bounds[part], bounds[part + 1]), part == 0, part == parts - 1
            mesh = Mesh(group, whole_experts, *place, links[part - 1][rank], links[part][rank])
            model, builder = stage.build(ModelContext(CPU, torch.float32, kernels_of("cpu"), mesh, weights))
            builder.load()
            runners.append(ModelRunner(model, builder, limits))
    inboxes = [queue.SimpleQueue() for _ in runners[1:]]

    def tell(message):
        for inbox in inboxes:
            inbox.put(message)

    with ThreadPoolExecutor(len(inboxes)) as pool:
        orders = (map(wire.decode, iter(inbox.get, b"")) for inbox in inboxes)
        followers = pool.map(follow_driver, runners[1:], orders)
        try:
            yield TokenEngine(runners[0], limits, tell_peers=lambda order: tell(wire.encode(order)))
        finally:
            tell(b"")
            list(followers)


def load_ranks(folder, back_end, weights, ranks=1, whole_experts=False, dtype=torch.float32):
    stage = open_model(str(folder)).stages["language"]
    stage.check()
    meshes = [Mesh(group, whole_experts) for group in thread_groups(ranks)]
    loaded = [stage.build(ModelContext(CPU, dtype, kernels_of(back_end), mesh, weights)) for mesh in meshes]
    for _, builder in loaded:
        builder.load()
    return loaded


def logits_of(loaded):
    """The first rank's, for ``PROMPTS``."""
    with ThreadPoolExecutor(len(loaded)) as pool:
        first, *_ = pool.map(lambda each: logits_in_steps(each, PROMPTS, STEPS), loaded)
    return first


def assert_near(actual, expected, tolerance=5e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def profile_ranks(folder, weights, back_end="reference", mesh=None):
    """One rank's declarations, on the meta device."""
    dtype = torch.float32 if back_end == "cpu" else torch.bfloat16
    ctx = ModelContext(torch.device("meta"), dtype, kernels_of(back_end), mesh or Mesh(), weights)
    return open_model(str(folder)).stages["language"].build(ctx)
