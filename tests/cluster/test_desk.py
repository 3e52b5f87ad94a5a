"""A server's batches when things go wrong. The lines' work is a stand-in; the store and the queue are real."""

import asyncio
import errno
import types

import pytest

from polystage.cluster.api.errors import ApiError
from polystage.cluster.batch import desk as desk_module
from polystage.cluster.batch.lines import read_lines
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from tests.support.batches import line, rows


def desk_of(folder, *names):
    plans = [Plan(name, name, None, Options(state_dir=str(folder))) for name in names]
    models = [types.SimpleNamespace(pipeline=types.SimpleNamespace(plan=plan), proof=True) for plan in plans]
    admission = types.SimpleNamespace(draining=False)
    return desk_module.Desk(types.SimpleNamespace(all=models, statuses=models, admission=admission))


@pytest.mark.parametrize(
    ("trouble", "status", "names"),
    [
        (OSError(errno.EIO, "bad disk"), "completed", "abc"),
        (ApiError("away", status=503), "completed", "abc"),
        (KeyError("a bug"), "failed", "a"),
    ],
)
def test_a_batch_never_loses_its_results_even_to_a_server_with_other_models(
    tmp_path, monkeypatch, trouble, status, names
):
    troubles = [trouble] * 7

    class Runner:
        def __init__(self, services, ledger, *_):
            self.ledger = ledger

        async def run(self):
            for each, name in zip(read_lines(self.ledger.source), "abc", strict=True):
                if name == "b" and troubles:
                    raise troubles.pop()
                if not self.ledger.has(each):
                    self.ledger.add(each, name, 200, b"{}", None)

    async def outcome():
        first, second = desk_of(tmp_path, "old"), desk_of(tmp_path, "new", "old")
        file = first.add_file("\n".join(map(line, "abc")).encode(), "in.jsonl", "batch")
        job = await first.create({"input_file_id": file.id, "endpoint": "/v1/completions"})
        running = asyncio.create_task(second.batches.run())
        while not (job := await second.batches.get(job.id)).ended:
            await asyncio.sleep(0.01)
        running.cancel()
        with second.open_file(second.files.get(second.describe(job)["output_file_id"])) as output:
            return second.describe(job)["status"], "".join(rows(output.read().decode()))

    monkeypatch.setattr(desk_module, "BatchRunner", Runner)
    monkeypatch.setattr(desk_module, "_RETRY", 0)
    assert asyncio.run(outcome()) == (status, names)
    assert desk_of(tmp_path, "stranger").files.page(None, 9, True) == []
