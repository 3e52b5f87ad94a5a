import pytest

from polystage.engine.batch_engine import BatchEngine
from polystage.engine.request import Job, Limits


def test_jobs_run_in_order_within_the_limits_and_none_is_lost_to_a_retreat():
    steps = []

    def model(inputs):
        if len(inputs) > 2:
            raise MemoryError
        steps.append(inputs)
        return [-each for each in inputs]

    engine, results = BatchEngine(model, int, Limits(9, 4, 10, 1, 0)), {}
    for number, size in enumerate([6, 5, 4, 2, 1, 1, 3, 7]):
        engine.add(Job(str(number), size))
    engine.abort("7")
    with pytest.raises(ValueError, match="its size is 10, and the plan allows 9"):
        engine.add(Job("large", 10))
    while engine.busy:
        try:
            results |= engine.step()
        except MemoryError:
            assert engine.retreat()
    assert steps == [[6], [5, 4], [2, 1], [1, 3]] and list(results.values()) == [-6, -5, -4, -2, -1, -1, -3]
