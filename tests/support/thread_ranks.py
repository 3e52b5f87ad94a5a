"""The ranks of a replica as threads of the test's own process."""

import contextlib
import functools
import multiprocessing
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace

import torch

from polystage.actors.protocol import wire
from polystage.engine.dp_coordinator import Coordinator, children_of
from polystage.engine.model_runner import ModelRunner
from polystage.engine.token_engine import TokenEngine, follow_driver
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.collectives import Group, Mesh
from tests.support.engines import CPU, drain, kernels_of, prompt, small_limits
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
        return functools.reduce(torch.add, self.all_gather(x))

    def reduce_scatter(self, x):
        return functools.reduce(torch.add, self.all_gather(x)[:, self.rank])

    def all_to_all(self, x, sent, received):
        self._shared[self.rank] = x.split(list(sent))
        self._barrier.wait()
        arrived = [each[self.rank].clone() for each in self._shared]
        self._barrier.wait()
        assert [len(each) for each in arrived] == list(received)
        return torch.cat(arrived)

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


def thread_meshes(data=1, tensor=1, whole_experts=False):
    """The ranks that share the same layers, in order. Several attention groups always hold their experts whole."""
    tensors, datas = [thread_groups(tensor) for _ in range(data)], [thread_groups(data) for _ in range(tensor)]
    datas = datas if data > 1 else [[Group()]] * tensor
    experts = thread_groups(data * tensor) if data > 1 else tensors[0] if whole_experts else [Group()] * tensor
    return [
        Mesh(tensor=tensors[d][t], data=datas[t][d], experts=experts[d * tensor + t])
        for d in range(data)
        for t in range(tensor)
    ]


def coordinators(groups):
    links = {group: multiprocessing.Pipe() for group in range(1, groups)}
    return [
        Coordinator(group, links[group][0] if group else None, [links[each][1] for each in children_of(group, groups)])
        for group in range(groups)
    ]


def thread_runners(stage, limits, data=1, tensor=1, bounds=None, whole_experts=False, weights="expanded", **mesh):
    """Every rank's, in order. ``bounds`` cut the layers into the parts of a pipeline."""
    bounds = bounds or (0, len(stage.spec.layers))
    parts, runners = len(bounds) - 1, []
    links = [[ThreadLink() if parts > 1 else None for _ in range(data * tensor)] for _ in range(parts)]
    for part in range(parts):
        place = {"layers": range(bounds[part], bounds[part + 1]), "first": part == 0, "last": part == parts - 1}
        for rank, groups in enumerate(thread_meshes(data, tensor, whole_experts)):
            mine = replace(groups, **place, **mesh, upstream=links[part - 1][rank], downstream=links[part][rank])
            model, builder = stage.build(ModelContext(CPU, torch.float32, kernels_of("cpu"), mine, weights))
            builder.load()
            runners.append(ModelRunner(model, builder, limits))
    return runners


@contextlib.contextmanager
def followed(runners):
    """For each attention group: its driver's runner, and the function that tells its other ranks what to do."""
    groups = [[] for _ in range(runners[0].ctx.mesh.data.size)]
    for runner in runners:
        groups[runner.ctx.mesh.data.rank].append((runner, queue.SimpleQueue()))

    def tell(followers, order):
        for _, inbox in followers:
            inbox.put(wire.encode(order))

    followers = [each for group in groups for each in group[1:]]
    following = [in_thread(follow_driver, each, map(wire.decode, iter(inbox.get, b""))) for each, inbox in followers]
    try:
        yield [(group[0][0], functools.partial(tell, group[1:])) for group in groups]
    finally:
        for _, inbox in followers:
            inbox.put(b"")
        results(following)


@contextlib.contextmanager
def engines_on_ranks(stage, data, tensor=1, bounds=None, whole_experts=False, weights="expanded", mesh=(), **limits):
    """Each attention group's engine, with its other ranks following it. ``mesh`` has further fields of each Mesh."""
    limits = small_limits(**{"steps_in_flight": len(bounds) - 1 if bounds else 1} | limits)
    with followed(thread_runners(stage, limits, data, tensor, bounds, whole_experts, weights, **dict(mesh))) as drivers:
        yield [
            TokenEngine(runner, limits, tell_peers=tell, coordinator=coordinator if data > 1 else None)
            for (runner, tell), coordinator in zip(drivers, coordinators(data), strict=True)
        ]


@contextlib.contextmanager
def engine_on_ranks(stage, *layout, **settings):
    """The same for one attention group."""
    with engines_on_ranks(stage, 1, *layout, **settings) as (engine,):
        yield engine


def drain_groups(engines, *requests):
    """As ``drain``, given a list of requests for each of the first engines. Each runs on a thread of its own."""
    outputs, idle, changed = {}, set(), threading.Condition()
    for engine, own in zip(engines, requests, strict=False):
        for request in own:
            engine.add(request)

    def drive(engine):
        while True:
            outputs.update({name: outputs.get(name, []) + more for name, more in drain(engine).items()})
            with changed:
                idle.add(engine)
                while len(idle) < len(engines) and not engine.busy:
                    changed.wait(0.001)  # another driver wakes it through a socket
                if len(idle) == len(engines):
                    return
                idle.remove(engine)

    results([in_thread(drive, engine) for engine in engines])
    return outputs


def answers_of_groups(engines, *requests):
    """The tokens of each of those requests, in one list."""
    outputs = drain_groups(engines, *requests)
    return [[token for each in outputs[request.id] for token in each.tokens] for own in requests for request in own]


def in_thread(work, *arguments):
    """A future. Its thread holds nothing up if it is left waiting for a rank that has failed."""
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def results(futures):
    """Raises the first error of any."""
    for future in as_completed(futures, timeout=200):
        future.result()
    return [future.result() for future in futures]


def load_ranks(folder, back_end, weights, ranks=1, whole_experts=False, dtype=torch.float32):
    stage = open_model(str(folder)).stages["language"]
    stage.check()
    meshes = thread_meshes(1, ranks, whole_experts)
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
