"""Every source pairs frees with allocations as a plain dictionary by address does."""

import json
import pickle

import pytest
from fuzzing.seeds import EPOCH_US, MEMSCOPE_COLUMNS
from hypothesis import given, settings
from hypothesis import strategies as st

from stepscope.importers.opening import open_any

BASE = 0x7F00_0000_0000
# A touch frees the address if it is live, and else allocates it. Few addresses, so much reuse.
touches = st.lists(
    st.tuples(st.integers(0, 1), st.integers(0, 3), st.integers(1, 4)), min_size=8, max_size=60
)


def play(history):
    """The events as (moment, device, address, signed size, total), and the blocks they make."""
    live, events, blocks = {}, [], []
    for moment, (device, slot, units) in enumerate(history, 1):
        address, size = BASE + slot * 4096, units * 512
        if block := live.pop((device, address), None):
            block[-1], size = moment, -block[2]
        else:
            blocks.append(live.setdefault((device, address), [device, address, size, moment, None]))
        total = sum(block[2] for block in live.values() if block[0] == device)
        events.append((moment, device, address, size, total))
    return events, [tuple(block) for block in blocks]


def kineto(events):
    def instant(moment, device, address, size, total):
        args = {"Bytes": size, "Addr": address, "Total Allocated": total, "Total Reserved": 1 << 20}
        args |= {"Device Type": 1, "Device Id": device}
        place = {"pid": 1, "tid": 1, "ts": EPOCH_US + moment}
        return {"ph": "i", "name": "[memory]", **place, "args": args}

    # Threads flush their events in any order.
    trace = {"schemaVersion": 1, "traceEvents": [instant(*event) for event in events[::-1]]}
    return json.dumps(trace).encode()


def memscope(events):
    rows = [
        f"{moment},{'MALLOC' if size > 0 else 'FREE'},PTA,N/A,{(EPOCH_US + moment) * 1000},7,7,"
        f'{device},{address:#x},"{{addr:{address:#x},size:{abs(size)},used:{total}}}",,'
        for moment, device, address, size, total in events
    ]
    return "\n".join([MEMSCOPE_COLUMNS, *rows, ""]).encode()


def snapshot(events):
    traces, last = [[], []], {}
    for moment, device, address, size, _ in events:
        event = {"addr": address, "size": abs(size), "time_us": EPOCH_US + moment}
        for action in ["alloc"] if size > 0 else ["free_requested", "free_completed"]:
            traces[device].append({"action": action, **event})
        last[device, address] = size
    segments = [
        {"device": device, "address": address, "total_size": size}
        | {"blocks": [{"size": size, "state": "active_allocated"}]}
        for (device, address), size in last.items()
        if size > 0
    ]
    return pickle.dumps({"segments": segments, "device_traces": traces})


@pytest.mark.parametrize("encode", [kineto, memscope, snapshot])
@settings(derandomize=True, deadline=None, max_examples=6)
@given(history=touches)
def test_importers_pair_by_device_and_address(tmp_path_factory, encode, history):
    events, blocks = play(history)
    path = tmp_path_factory.mktemp("pairing") / "input"
    path.write_bytes(encode(events))

    run = open_any(path)

    assert blocks == run.rows(
        f"""SELECT right(device, 1)::INT, address, size_bytes,
            alloc_ns // 1000 - {EPOCH_US}, free_ns // 1000 - {EPOCH_US}
        FROM blocks ORDER BY alloc_ns"""
    )
    peaks = "SELECT right(device, 1)::INT, max(allocated_bytes) FROM pool_totals GROUP BY 1"
    assert dict(run.rows(peaks)) == {
        device: max(event[4] for event in events if event[1] == device) for device, _, _ in history
    }
