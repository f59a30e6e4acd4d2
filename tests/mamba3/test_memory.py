"""The scratch memory that the plans ask for, and a prefill that runs in windows to save some."""

import math
from itertools import accumulate

import pytest
import torch

from fastkern.mamba3 import Mamba3Mixer, ops
from fastkern.mamba3.planning import prefill as planning
from fastkern.runtime.plan import Operand, as_operands, output_slot
from tests.backends import interpreter
from tests.machine_code import H100, variants
from tests.mamba3.support import MIMO, assert_result, make, slow, tokens, truth


def planned_bytes(op, *inputs):
    """Of its outputs and its scratch memory."""
    expected = enumerate(op.expected(inputs))
    outputs = [Operand.fresh_output(o.shape, o.dtype, output_slot(i)) for i, o in expected]
    plan = op.plan(H100, tuple(outputs), *as_operands(inputs))
    return plan.scratch_bytes + sum(math.prod(o.shape) * o.dtype.itemsize for o in outputs)


def peaks(d_model, batch, length, **options):
    """Of a prefill and of its backward pass, with `projected`, in multiples of the input."""
    pytest.importorskip("triton")
    mixer = Mamba3Mixer(d_model, **options, device="meta", dtype=torch.bfloat16)
    u = torch.empty(batch, length, d_model, device="meta", dtype=torch.bfloat16)
    projected = mixer.in_proj(u)
    inputs = *mixer._layer(), projected, None, *[None] * 4
    upstream = [u.new_empty(o.shape, dtype=o.dtype) for o in ops.PREFILL.expected(inputs)]
    forward = planned_bytes(ops.PREFILL, *inputs)
    backward = planned_bytes(ops.BACKWARD, *upstream, *inputs) + sum(t.nbytes for t in upstream)
    return [(projected.nbytes + each) / u.nbytes for each in (forward, backward)]


@pytest.mark.parametrize("sizes", [(1024, 1, 4096), (1024, 16, 2048), (2048, 4, 8192)], ids=str)
def test_mimo_needs_little_more_than_siso(sizes):
    siso, mimo = (peaks(*sizes, is_mimo=is_mimo, is_outproj_norm=True) for is_mimo in (False, True))
    assert max(siso[0], mimo[0]) < 20
    assert siso[1] < 33
    assert mimo[1] < 2 * siso[1]


@pytest.mark.parametrize("sizes", [(1024, 4, 2048), (1024, 16, 2048), (2048, 4, 8192)], ids=str)
def test_hoppers_own_kernels_need_less(sizes):
    siso, mimo = (peaks(*sizes, is_mimo=is_mimo) for is_mimo in (False, True))
    assert max(siso[0], mimo[0]) < 11
    assert siso[1] < 24
    assert mimo[1] < 2.5 * siso[1]


@pytest.fixture
def four_windows(monkeypatch):
    def cut(config, tiles, batch, *others):
        return batch._replace(window_bits=2)

    monkeypatch.setattr(planning, "_in_windows", cut)


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lengths", [None, slow([41, 0, 3, 32])], ids=["plain", "packed"])
@pytest.mark.usefixtures("four_windows")
@torch.no_grad()
def test_a_prefill_in_windows(backend, lengths):
    # No other test has this layer, so none has stored its plan.
    mixer = make(MIMO | {"expand": 1, "d_state": 18}, "cuda" if backend == "cuda" else "cpu")
    sequences = [tokens(mixer, 1, 2 + length) for length in lengths or [37, 37]]
    start = mixer(torch.cat([u[:, :2] for u in sequences]))[1]
    if lengths:
        offsets = torch.tensor([0, *accumulate(lengths)], device=start.ssm.device)
        arguments = torch.cat([u[:, 2:] for u in sequences], 1), start, offsets
    else:
        arguments = (torch.cat(sequences),)
    if backend == "cuda":
        y, cache = mixer(*arguments)
    else:
        with interpreter().every_op() as launched:
            y, cache = mixer(*arguments)
        assert [launch.name for launch in launched].count("scan_kernel") == 4
    for i, found in enumerate(y.split(lengths, 1) if lengths else y.split(1)):
        exact, state = truth(mixer, sequences[i])
        assert_result((found, cache[i]), (exact[:, 2:] if lengths else exact, state))


@torch.no_grad()
def test_windows_compile_nothing_new(request):
    mixer = make(MIMO | {"d_state": 10}, "cpu", torch.bfloat16)
    with variants() as whole:
        mixer(tokens(mixer, 1, 2))
    request.getfixturevalue("four_windows")
    with variants() as windowed:
        mixer(tokens(mixer, 1, 2))
    assert windowed == whole


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("normalizes", [False, True], ids=["Hopper's own", "in windows"])
@torch.no_grad()
def test_a_long_mimo_prefill(normalizes):
    config = {"d_model": 1024, "is_mimo": True, "is_outproj_norm": normalizes}
    mixer = make(config, "cuda", torch.bfloat16)
    u = tokens(mixer, 1, 4099)
    assert_result(mixer(u), truth(mixer, u, mixer.in_proj(u)))
