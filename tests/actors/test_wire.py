import msgpack
import numpy as np
import pytest
import torch

from polystage.actors.protocol import wire
from polystage.engine.request import Embedding, Output, Request, SamplingParams, StageJob
from polystage.placement.fleet import this_node


def test_records_come_back_equal():
    sent = [Request("a", [1, 2], 3, SamplingParams(0.5, seed=2**64 - 1)), Output("a", [4], "stop"), this_node()]
    assert wire.decode(wire.encode(sent)) == sent


def test_dataclasses_and_payloads_come_back_from_untyped_fields():
    plain, payloads = {"": ["tensor"], 0: {}}, []
    inputs = [plain, Output("a", [4]), wire.PayloadRef("first", 1), {"next": wire.PayloadRef("second", 1)}]
    received = wire.decode(wire.encode(StageJob("a", inputs, (1, 0.5)), payloads), [10, 20])
    assert payloads == ["first", "second"]
    assert received == StageJob("a", [plain, Output("a", [4]), 10, {"next": 20}], (1, 0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 5)])
def test_tensors_travel_as_raw_bytes(dtype, shape):
    tensor = (torch.randn(shape) * 9).to(dtype).t()
    data = wire.encode(Embedding(3, tensor, b"\xff"))
    received = wire.decode(data)
    assert received.values.dtype == dtype and torch.equal(received.values, tensor) and received.digest == b"\xff"
    assert len(data) < tensor.nbytes + 100


def test_arrays_come_back_writable():
    received = wire.decode(wire.encode(np.arange(6).reshape(2, 3).T))
    assert received.tolist() == [[0, 3], [1, 4], [2, 5]] and received.flags.writeable


@pytest.mark.parametrize("name", ["builtins:dict", "polystage.actors.protocol.wire:encode"])
def test_nothing_but_our_dataclasses_is_built(name):
    with pytest.raises(TypeError, match="no wire format"):
        wire.decode(msgpack.packb({b"": [name]}))
