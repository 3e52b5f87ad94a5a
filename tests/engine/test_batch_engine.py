import pytest

from polystage.engine.batch_engine import BatchEngine
from polystage.engine.request import EngineConfig, StageJob


def test_jobs_run_in_order_within_the_limits_and_none_is_lost_when_the_batch_shrinks():
    steps = []

    def model(inputs):
        if len(inputs) > 2:
            raise MemoryError
        steps.append(inputs)
        return [-each for each in inputs]

    engine, results = BatchEngine(model, int, EngineConfig(9, 4, 10, 1, 0)), {}
    for number, size in enumerate([6, 5, 4, 2, 1, 1, 3, 7]):
        engine.add(StageJob(str(number), size))
    engine.abort("7")
    with pytest.raises(ValueError, match="its size is 10, and the plan allows 9"):
        engine.add(StageJob("large", 10))
    while engine.busy:
        try:
            results |= engine.step()
        except MemoryError:
            assert engine.shrink_batch()
    assert steps == [[6], [5, 4], [2, 1], [1, 3]] and list(results.values()) == [-6, -5, -4, -2, -1, -1, -3]


def test_batches_grow_back_after_running_out_of_memory():
    sizes = []
    engine = BatchEngine(lambda inputs: sizes.append(len(inputs)) or inputs, int, EngineConfig(9, 8, 100, 1, 0))
    for number in range(2000):
        engine.add(StageJob(str(number), 1))
    assert engine.shrink_batch() and engine.shrink_batch()
    while engine.busy:
        engine.step()
    assert sizes == [2] * 100 + [4] * 100 + [8] * 175


def test_a_job_goes_by_priority_then_by_finish_time_then_by_age():
    engine = BatchEngine(lambda inputs: inputs, int, EngineConfig(9, 2, 100, 1, 0))
    for name, precedence in {"idle": (1, 0.0), "big": (0, 9.0), "big too": (0, 9.0), "small": (0, 2.0)}.items():
        engine.add(StageJob(name, 1, precedence))
    assert [*engine.step(), *engine.step()] == ["small", "big", "big too", "idle"]
