from polystage.actors.worker.output_batcher import OutputBatcher
from polystage.engine.request import Output


def deliveries(interval, step_time, count):
    pacer = OutputBatcher(interval)
    steps = [[Output("a", [n], "length" if n == count - 1 else None)] for n in range(count)]
    return [due[0].tokens for n, step in enumerate(steps) if (due := pacer.add(step, 100 + n * step_time))]


def test_the_first_and_last_tokens_leave_at_once_and_the_rest_within_the_interval():
    assert deliveries(1, 0.3, 9) == [[0], [1, 2, 3], [4, 5, 6], [7, 8]]


def test_slow_steps_and_no_interval_hold_nothing():
    assert deliveries(1, 0.6, 3) == deliveries(0, 0.001, 3) == [[0], [1], [2]]


def test_an_aborted_request_leaves_nothing_behind():
    pacer = OutputBatcher(1)
    pacer.add([Output("a", [1])], 100)
    assert pacer.add([Output("a", [2])], 100.1) == []
    pacer.forget("a")
    assert pacer.add([], 200) == []
