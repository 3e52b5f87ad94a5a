"""Rebalancing at steps that do not depend on how quickly a thread reads."""

from concurrent.futures import Future
from unittest import mock

from polystage.engine import expert_balancer


class _Inline:
    def __init__(self, *_):
        pass

    def submit(self, work, *arguments):
        future = Future()
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def reading_inline():
    """For the balancers that are made within it."""
    return mock.patch.object(expert_balancer, "ThreadPoolExecutor", _Inline)
