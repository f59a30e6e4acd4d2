"""Streams, graphs, threads, devices and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.harness import memory
from fastkern.activation import gelu_quick, silu_and_mul, silu_and_mul_quant
from fastkern.runtime import compiler
from fastkern.runtime.launcher import PythonLauncher, Routes
from tests.activation.support import (
    DEFINITIONS,
    QUANT,
    assert_right,
    blank_out,
    call,
    every_op,
    inputs_of,
    same_bits,
)

pytestmark = pytest.mark.gpu


def randn(*shape, device="cuda"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def test_known_calls_stay_out_of_python(monkeypatch):
    x = randn(4, 64)
    expected = silu_and_mul(x)
    monkeypatch.setattr(DEFINITIONS["silu_and_mul"], "tensors", None)
    assert same_bits(silu_and_mul(x), expected)
    with torch.inference_mode():
        assert same_bits(silu_and_mul(x), expected)


@every_op
def test_the_python_launcher_gives_the_same_bits(monkeypatch, op):
    inputs = inputs_of(op, randn(5, 200))
    expected, definition = call(op, *inputs), DEFINITIONS[op]
    launcher = PythonLauncher(Routes(definition._route, definition), 8)
    monkeypatch.setattr(definition, "launcher", launcher)
    monkeypatch.setattr(definition, "eager", launcher)
    for _ in range(2):
        assert same_bits(call(op, *inputs), expected)
        assert same_bits(call(op, *inputs, out=blank_out(op, inputs[0])), expected)
    assert len(launcher) == 2


@every_op
def test_a_new_token_count_never_compiles(op):
    call(op, *inputs_of(op, randn(1, 2 * 1032)))
    compiled = compiler.compile_variant.cache_info().misses
    for rows in (2, 3, 16, 255, 1000, 3001, 20000):
        call(op, *inputs_of(op, randn(rows, 2 * 1032)))
    assert compiler.compile_variant.cache_info().misses == compiled


def test_the_current_stream_is_read_on_every_call():
    x, fresh = randn(8, 256), randn(8, 256)
    silu_and_mul(x)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.copy_(fresh)
        result = silu_and_mul(x)
    stream.synchronize()
    assert_right("silu_and_mul", result, (fresh,))


@pytest.mark.unsanitized
def test_graph_replay_reads_new_values_even_if_captured_at_first_sight():
    x, scale = inputs_of(QUANT, randn(3, 7, 2 * 333)[:, ::2])
    out, graph = blank_out("silu_and_mul", x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        silu_and_mul(x, out=out)
        quantised = silu_and_mul_quant(x, scale)
    for value in (0.5, 0.01):
        x.normal_()
        scale.fill_(value)
        graph.replay()
        assert_right("silu_and_mul", out, (x,))
        assert_right(QUANT, quantised, (x, scale))


@pytest.mark.unsanitized
@pytest.mark.parametrize("rows", [1, 150, 400, 1000, 3000, 5000])
def test_overlapping_launches_keep_their_order(rows):
    start = randn(rows, 4096).abs() + 1

    def chain(between):
        first, second = start.clone(), torch.zeros_like(start)
        for _ in range(10):
            # Each launch reads what the last one wrote, and overwrites what that one read.
            gelu_quick(first, out=second)
            between()
            gelu_quick(second, out=first)
            between()
        return first

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    assert not same_bits(expected, start)
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert same_bits(replayed, expected)
        assert same_bits(chain(lambda: None), expected)


def test_threads():
    inputs = [randn(1 + rows, 2 * 520) for rows in range(40)]
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [silu_and_mul(x) for x in inputs * 3]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(8) as pool:
        everyones = list(pool.map(work, range(8)))
    expected = [silu_and_mul(x) for x in inputs * 3]
    assert all(all(map(same_bits, results, expected)) for results in everyones)


def test_a_thread_that_has_no_cuda_context():
    x = randn(4, 64)
    out = silu_and_mul(x, out=blank_out("silu_and_mul", x)).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(silu_and_mul, x, out).result()
    assert_right("silu_and_mul", out, (x,))


def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        x = randn(4, 64, device=device)
        result = silu_and_mul(x)
        assert (result.device, torch.cuda.current_device()) == (x.device, 0)
        assert_right("silu_and_mul", result, (x,))


@every_op
@pytest.mark.unsanitized
def test_memory_is_the_output_and_nothing_else(op):
    for x in (randn(64, 512), randn(512, 6, 9).permute(2, 1, 0)):
        inputs, out = inputs_of(op, x), blank_out(op, x)
        assert memory.peak_bytes(lambda inputs=inputs: call(op, *inputs)) == out.nbytes
        assert memory.peak_bytes(lambda inputs=inputs, out=out: call(op, *inputs, out=out)) == 0
