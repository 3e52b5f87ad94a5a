"""Faults for real processes. Python imports this at start-up when the folder is on PYTHONPATH; see ``faults.py``."""

import dataclasses
import importlib.machinery
import json
import os
import signal
import sys
import time
from pathlib import Path


def orders():
    return json.loads(Path(os.environ["FAULTS"]).read_text())


def break_kernels(module):
    if orders().get("kernels"):

        def crash(*_):
            os.kill(os.getpid(), signal.SIGSEGV)

        module.KERNELS = dataclasses.replace(module.KERNELS, rms_norm=crash, rotate=lambda *_: None)
    if text := orders().get("kernel_error"):

        def fail(*_):
            raise RuntimeError(text)

        module.KERNELS = dataclasses.replace(module.KERNELS, gate=fail)


def once(name):
    """True in one process, one time."""
    try:
        Path(os.environ["FAULTS"]).with_name(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def hold(now):
    if once(now["name"]):
        Path(os.environ["FAULTS"]).with_name(f"{now['name']}.pid").write_text(f"{os.getpid()}\n")
        while orders()["name"] == now["name"]:
            time.sleep(0.02)


def break_jobs(module):
    step = module.BatchEngine.step

    def faulty(self):
        if (now := orders()).get("job_gate") and self.busy:
            hold(now)
        return step(self)

    module.BatchEngine.step = faulty


def break_chunks(module):
    step = module.DiffusionEngine.step

    def faulty(self):
        with Path(os.environ["FAULTS"]).with_name("passes").open("a") as passes:
            passes.write(".")
        if (now := orders()).get("chunk_gate") == next(iter(self.waiting.values())).inputs.number:
            hold(now)
        return step(self)

    module.DiffusionEngine.step = faulty


def break_runner(module):
    start = module.ModelRunner.start

    def faulty(self, step, *more):
        import torch

        now = {} if self.ctx.device.type == "meta" else orders()
        if "poison" in now and step.tokens.tolist().count(now["poison"]) >= 5:
            os.kill(os.getpid(), signal.SIGKILL)
        if len(step.tokens) > now.get("most_rows", 1e9):
            raise torch.OutOfMemoryError("out of memory. Tried to allocate 2.00 GiB")
        if "error" in now and once(now["name"]):
            raise RuntimeError(now["error"])
        if "gate" in now and step.positions.max() >= now["gate"]:
            hold(now)
        return start(self, step, *more)

    module.ModelRunner.start = faulty


def break_transfers(module):
    send = module.Channel.send

    def faulty(self, message):
        send(self, message)
        now = orders() if type(message).__name__ == "Frame" else {}
        if "cut" in now and message.start >= now["cut"] and once(now["name"]):
            self.cut()

    module.Channel.send = faulty


def break_loading(module):
    load = module.WeightBuilder.load

    def faulty(self, *arguments):
        now = orders()
        if "die_loading" in now and (now["die_loading"] == "always" or once(now["name"])):
            os.kill(os.getpid(), signal.SIGKILL)
        if "load_error" in now:
            raise RuntimeError(now["load_error"])
        if now.get("load_gate"):
            arguments[0](0.5)
            hold(now)
        load(self, *arguments)

    module.WeightBuilder.load = faulty


PATCHES = {
    "polystage.platforms.cpu.kernels": break_kernels,
    "polystage.engine.model_runner": break_runner,
    "polystage.engine.batch_engine": break_jobs,
    "polystage.engine.diffusion_engine": break_chunks,
    "polystage.models.weight_builder": break_loading,
    "polystage.actors.worker.kv_connector.channel": break_transfers,
}


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), PATCHES[name](module))
        return spec


sys.meta_path.insert(0, Finder)
