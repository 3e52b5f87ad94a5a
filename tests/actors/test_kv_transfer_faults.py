"""However a KV transfer ends, the answer is that of one engine, and nothing is left behind."""

import contextlib
import random
import socket
import threading
from dataclasses import replace
from multiprocessing import AuthenticationError

import psutil
import pytest
import torch

from polystage.actors.protocol.messages import Abort
from polystage.actors.worker.kv_connector.channel import Channel
from polystage.actors.worker.kv_connector.consumer import Consumer
from polystage.actors.worker.kv_connector.messages import Frame
from polystage.actors.worker.kv_connector.producer import Producer
from polystage.engine.kv_shard import empty_part
from polystage.engine.request import Request
from tests.support.engines import prompt, small_windows
from tests.support.kv_transfer import (
    Network,
    alone,
    disaggregated,
    joined,
    legs,
    pair,
    poison,
    replica,
    submit,
    transfer_threads,
    until,
)

LONG = Request("long", prompt(150), 3, top_logprobs=1)
IMPATIENT = {"timeout": 0.3}
# A chunk is then 21 positions of the tiny Llama, and a transfer has four on their way.
LITTLE_ROOM = {"staging_bytes": 128 << 10}


def sockets():
    return {each.fd for each in psutil.Process().net_connections()}


@pytest.fixture(autouse=True)
def nothing_leaks():
    before = sockets()
    yield
    until(lambda: not transfer_threads() and sockets() <= before)


@contextlib.contextmanager
def stalled(folder, offset=70_000, **settings):
    """``LONG`` is in mid-transfer, and stays there until the network is mended."""
    with pair(folder, **settings) as (prefill, decode), Network() as network:
        network.carry_frames_to(decode)
        network.arm("stall", offset)
        submit(prefill, decode, LONG)
        decode.until(lambda: network.struck or decode.counts.failures)
        yield prefill, decode, network


def check(folder, decode, *requests):
    tokens, logprobs = alone(folder, *requests)
    assert [decode.answer(each.id) for each in requests] == tokens
    assert joined(decode.outputs, requests, "logprobs") == logprobs
    decode.wait_empty()


@pytest.mark.parametrize(
    ("name", "limits", "faults"),
    [("llama", {}, 24), ("gemma3", small_windows(11, spare=4), 4), ("qwen3.5", {"snapshots": 2}, 4)],
)
def test_a_cut_or_a_flipped_bit_at_any_byte(tiny, name, limits, faults):
    tokens, logprobs = alone(tiny(name), LONG)
    sides = {"max_num_batched_tokens": 41}, {"bounds": (0, 1, 3)}
    with pair(tiny(name), *sides, **limits) as (prefill, decode), Network() as network:
        network.carry_frames_to(decode)
        assert disaggregated(prefill, decode, LONG) == tokens
        until(lambda: transfer_threads() == 4)
        # Some fall in a handshake, a header or a frame's list of parts.
        offsets = [1, 40, 130, *random.Random(0).sample(range(network.carried - 1000), faults)]
        arrived = set()
        for number, offset in enumerate(offsets):
            until(lambda: transfer_threads() == 4)  # each rank's listener, and one for the follower's reports
            poison(*decode.runners)
            network.arm("flip" if number % 4 == 3 else "cut", offset)
            request = replace(LONG, id=str(number), salt=str(number))
            assert disaggregated(prefill, decode, request) == tokens
            assert joined(decode.outputs, [request], "logprobs") == logprobs
            assert network.struck and decode.counts.failures == number + 1
            arrived.add(decode.outputs[request.id][0].transferred)
            prefill.wait_empty()
            decode.wait_empty()
        assert max(arrived) < 149 if name == "llama" else arrived == {0}


def test_what_every_rank_has_is_kept_and_cached_and_no_more(tiny):
    folder = tiny("llama")
    with pair(folder, decode={"bounds": (0, 1, 3)}) as (prefill, decode):
        receive = decode.ranks[1].handlers[Frame]

        def only_the_first_chunk(channel, frame):
            receive(channel, frame) if frame.start == 0 else until(lambda: decode.finished("long"))

        decode.ranks[1].handlers[Frame] = only_the_first_chunk
        submit(prefill, decode, LONG)
        decode.until(lambda: decode.counts.bytes == (149 + 2 * 64) * 64 * 4)
        sequence = decode.scheduler["long"]
        assert [sequence.key(block) in decode.scheduler.cache.pools[0] for block in range(4)] == [1, 1, 0, 0]
        prefill.inbox.put(Abort("long"))
        check(folder, decode, LONG)
        assert (decode.outputs["long"][0].transferred, decode.load.kv_failures, decode.load.kv_tokens) == (64, 1, 64)


def test_others_decode_while_one_waits_and_it_goes_on_once_the_network_does(tiny):
    other = Request("other", prompt(9, 1), 20)
    with stalled(tiny("llama"), network=LITTLE_ROOM, prefill={"max_num_seqs": 2}) as (prefill, decode, network):
        assert disaggregated(prefill, decode, other) == alone(tiny("llama"), other)[0]
        decode.until(lambda: not decode.scheduler.runnable)
        assert not decode.outputs["long"]
        network.mend()
        check(tiny("llama"), decode, LONG)
        assert (decode.counts.failures, decode.counts.tokens, decode.counts.bytes) == (0, 157, 157 * 3 * 64 * 4)


def test_a_decode_engine_that_stores_nothing_stops_its_sender(tiny):
    room = LITTLE_ROOM["staging_bytes"] // 4
    with pair(tiny("llama"), {"network": LITTLE_ROOM}, {"network": {"staging_bytes": room}}) as (prefill, decode):
        receiver = decode.ranks[0].receiver
        store, receiver.store = receiver.store, lambda: until(lambda: receiver.store is store) and store()
        submit(prefill, decode, LONG)
        prefill.until(lambda: prefill.connector._chunks and not prefill.scheduler.runnable and receiver.nbytes)
        assert receiver.nbytes <= room and prefill.connector._transfers["key of long"].sent < 149
        receiver.store = store
        check(tiny("llama"), decode, LONG)
        assert decode.counts.failures == 0


def test_a_stall_times_out(tiny):
    with stalled(tiny("llama"), network=IMPATIENT) as (prefill, decode, _):
        check(tiny("llama"), decode, LONG)
        prefill.wait_empty()
        assert decode.counts.failures == 1 and prefill.outputs["long"][0].finish == "stop"


def test_so_does_a_prefill_engine_that_falls_silent_or_never_gets_the_request(tiny):
    with pair(tiny("llama"), network=IMPATIENT) as (prefill, decode), Network() as network:
        network.arm("stall", 200)
        submit(prefill, decode, LONG, source=network.before(prefill.endpoint))
        decode.inbox.put(legs(lost := replace(LONG, id="lost", salt="a"), prefill.endpoint)[1])
        check(tiny("llama"), decode, LONG, lost)
        assert decode.counts.failures == 2


@pytest.mark.parametrize("aborted", ["prefill", "decode"])
def test_an_abort_on_either_side_frees_both(tiny, aborted):
    with stalled(tiny("llama")) as (prefill, decode, _):
        (prefill if aborted == "prefill" else decode).inbox.put(Abort("long"))
        prefill.wait_empty()
        decode.wait_empty()
        assert decode.finished("long") == (aborted == "prefill")
        assert prefill.finished("long") == (aborted == "decode")


def test_a_late_frame_does_not_reach_blocks_that_a_preemption_gave_to_another(tiny):
    urgent = Request("urgent", prompt(200, 1), 40, priority=-1, top_logprobs=1)
    with stalled(tiny("llama"), decode={"blocks": 8}) as (prefill, decode, network):
        decode.inbox.put(urgent)
        decode.until(lambda: decode.outputs["urgent"])
        network.mend()
        check(tiny("llama"), decode, urgent, LONG)
        assert (decode.scheduler.preemptions, decode.counts.failures) == (1, 1)
        prefill.wait_empty()


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_sender_that_is_preempted_computes_its_prompt_again_and_goes_on(tiny, name):
    urgent, sender = Request("urgent", prompt(200, 1), 1, priority=-1), {"blocks": 8, "prefix_caching": False}
    with stalled(tiny(name), 500, prefill=sender, network={"staging_bytes": 1}) as (prefill, decode, network):
        prefill.inbox.put(urgent)
        prefill.answer("urgent")
        network.mend()
        check(tiny(name), decode, LONG)
        assert (prefill.scheduler.preemptions, decode.outputs["long"][0].transferred) == (1, 149)


def test_more_requests_than_either_side_has_room_for_in_opposite_orders(tiny):
    requests = [Request(str(n), prompt(70 + 9 * n, n), 4, top_logprobs=1) for n in range(8)]
    with pair(tiny("llama"), {"max_num_seqs": 1}, {"max_num_seqs": 2}, blocks=10) as (prefill, decode):
        copies, originals = zip(*(legs(each, prefill.endpoint) for each in requests), strict=True)
        prefill.inbox.put(*reversed(copies))
        decode.inbox.put(*originals)
        check(tiny("llama"), decode, *requests)
        prefill.wait_empty()
        assert (decode.counts.transfers, decode.counts.failures) == (8, 0)


def test_a_prefill_engine_that_is_gone_restarted_or_unlike_is_not_waited_for(tiny):
    folder, patient = tiny("llama"), {"network": {"timeout": 600}}
    with pair(folder, **patient) as (prefill, decode):
        with replica(Producer, folder) as [gone]:
            pass
        restarted = replace(prefill.endpoint, secret=gone.endpoint.secret)
        requests = [replace(LONG, id=str(n), salt=str(n)) for n in range(6)]
        submit(prefill, decode, requests[0], source=gone.endpoint)
        submit(prefill, decode, requests[1], source=restarted)
        copy, original = legs(requests[2], prefill.endpoint)
        prefill.inbox.put(replace(copy, prompt=prompt(150, 1)), legs(requests[3], None)[0], Abort("3"))
        decode.inbox.put(original, legs(requests[3], prefill.endpoint)[1])
        with replica(Producer, folder, kv_cache_dtype="int8") as [narrow], replica(Producer, tiny("qwen3")) as [other]:
            submit(narrow, decode, requests[4])
            submit(other, decode, requests[5])
            check(folder, decode, *requests)
        assert (decode.counts.failures, decode.counts.bytes) == (6, 0)


def test_a_decode_engine_that_is_gone_is_not_waited_for(tiny):
    with replica(Producer, tiny("llama")) as [prefill], Network() as network:
        with replica(Consumer, tiny("llama")) as [decode]:
            network.carry_frames_to(decode)
            network.arm("stall", 70_000)
            submit(prefill, decode, LONG)
            decode.until(lambda: network.struck)
        assert prefill.answer("long") == []
        prefill.wait_empty()


def test_frames_that_are_duplicates_misshapen_or_from_strangers_are_refused(tiny):
    with pair(tiny("llama")) as (prefill, decode):
        endpoint, parts, mended = decode.endpoint, decode.ranks[0].member.parts, threading.Event()
        receive = decode.ranks[0].handlers[Frame]

        def hold_the_real_first_chunk(channel, frame):
            if frame.start == frame.cached == 0:
                mended.wait()
            receive(channel, frame)

        decode.ranks[0].handlers[Frame] = hold_the_real_first_chunk
        submit(prefill, decode, LONG)

        def offer(frame, to=endpoint):
            with pytest.raises((OSError, AuthenticationError)), contextlib.closing(Channel.dial(to, 100)) as channel:
                channel.send(frame)
                for part in frame.parts:
                    channel.send_tensor(empty_part(part, frame.stop - frame.start).fill_(torch.nan))
                channel.receive()

        decode.until(lambda: decode.counts.bytes == (149 - 64) * 3 * 64 * 4)
        offer(Frame(0, 0, 64, 1, parts), replace(endpoint, secret=b"guess"))
        offer(Frame(0, 64, 128, 1, parts))
        offer(Frame(0, 100, 150, 0, parts))
        offer(Frame(0, 0, 64, 1, [parts[0], parts[0]]))
        offer(Frame(0, 0, 64, 1, [replace(parts[0], shape=(8, 2))]))
        with socket.create_connection((endpoint.address, endpoint.port)):
            mended.set()
            check(tiny("llama"), decode, LONG)
        offer(Frame(0, 0, 64, 1, parts))
        assert decode.counts.failures == 0
