import gc

import pytest
import torch

from benchmarks.harness import memory, timers


def test_wall_time_is_per_call(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timers.time, "perf_counter", lambda: now[0])

    def call():
        now[0] += 7e-6

    assert timers.wall_clock(call, torch.device("cpu"))() == pytest.approx(7e-6)


def test_clocks_take_turns_and_warm_up_is_dropped():
    ticks = iter(range(100))
    taken = timers.interleave({"a": ticks.__next__, "b": ticks.__next__}, warmup=1, samples=2)
    assert taken == {"a": [2, 4], "b": [3, 5]}


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_cold_graph_cycles_through_the_copies():
    counters = [torch.zeros(1, device="cuda") for _ in range(4)]
    clock = timers.cold_gpu_clock([lambda counter=counter: counter.add_(1) for counter in counters])
    before = torch.cat(counters)
    assert clock() > 0
    assert (torch.cat(counters) - before).tolist() == [timers.CALLS_PER_GRAPH / 4] * 4


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_older_garbage_does_not_hide_a_calls_peak():
    gc.collect()
    garbage = [torch.empty(2**20, device="cuda")]
    garbage.append(garbage)
    del garbage

    def call():
        enough_to_collect = [[] for _ in range(10 * gc.get_threshold()[0])]
        return enough_to_collect, torch.empty(512, dtype=torch.uint8, device="cuda")

    assert memory.peak_bytes(call) == 512


def test_the_cpu_clock_stops_while_the_thread_waits_for_a_core(monkeypatch, tmp_path):
    monkeypatch.setattr(timers, "_SCHEDULER", tmp_path / "schedstat")
    monkeypatch.setattr(timers.time, "perf_counter", lambda: 5.0)
    assert timers.unpreempted_seconds() == 5
    (tmp_path / "schedstat").write_text("1000000000 2000000000 7\n")
    assert timers.unpreempted_seconds() == 3
