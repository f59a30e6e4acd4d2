"""Steps of many rows, and calls on the slots of a pool."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.simulators.machine_code import only_planning
from fastkern.mamba3 import Mamba3Cache, Mamba3Mixer, ops
from fastkern.mamba3.planning import step as planning
from tests.machine_code import GPUS, check_plan
from tests.mamba3.support import (
    MIMO,
    SISO,
    TOLERANCE,
    assert_near,
    assert_result,
    both_kinds,
    make,
    slow,
    tokens,
    truth,
)

ODD = {"d_model": 15, "d_state": 10, "headdim": 5, "ngroups": 3}
# Its projections take several tiles each way, and end inside one.
WIDE = {"d_model": 280, "expand": 0.1, "d_state": 4, "headdim": 28}


def prefilled(mixer, u):
    """The cache after `u`, without the prefill's kernels."""
    cache = mixer.empty_cache(len(u))
    cache.copy_(Mamba3Cache(*truth(mixer, u)[1]))
    return cache


def poisoned_pool(mixer, rows):
    pool = mixer.empty_cache(rows)
    for tensor in pool:
        tensor.fill_(torch.nan)
    return pool


@pytest.mark.parametrize(
    ("config", "batch", "dtype"),
    [
        (WIDE, 5, torch.bfloat16),
        (WIDE, 17, torch.float32),
        slow(WIDE, 64, torch.float16),
        slow(ODD, 16, torch.float32),
    ],
)
def test_a_batch_with_its_own_projections(backend_device, config, batch, dtype):
    mixer = make(config, backend_device, dtype)
    u = tokens(mixer, batch, 3)
    exact, state = truth(mixer, u)
    for token in (u[:, 2], u[:, 2].T.contiguous().T):
        assert_result(mixer.step(token, prefilled(mixer, u[:, :2])), (exact[:, 2], state))
        for linear in (mixer.in_proj, mixer.out_proj):
            linear.weight.data = linear.weight.T.contiguous().T


def test_a_weight_with_a_product_of_its_own_keeps_it(device):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is F.linear:
                return 2 * F.linear(args[0], args[1].as_subclass(torch.Tensor))
            return super().__torch_function__(function, types, args, kwargs)

    mixer = make(SISO, device)
    u = tokens(mixer, 9, 1)
    exact = truth(mixer, u)[0]
    mixer.out_proj.weight = torch.nn.Parameter(mixer.out_proj.weight.data.as_subclass(Doubling))
    assert_near(mixer.step(u, mixer.empty_cache(9))[0], 2 * exact, 1e-5)


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("d_model", [1024, 2048])
@torch.no_grad()
def test_batches_at_a_real_width(config, dtype, d_model):
    mixer = make(config | {"d_model": d_model, "d_state": 128, "headdim": 64}, "cuda", dtype)
    for batch in (5, 16, 17, 64, 65):
        u, slots = tokens(mixer, batch, 3), torch.randperm(batch + 3, device="cuda")[:batch]
        cache, pool = prefilled(mixer, u[:, :2]), poisoned_pool(mixer, batch + 3)
        pool[slots] = cache
        exact, state = truth(mixer, u)
        assert_result(mixer.step(u[:, 2], cache), (exact[:, 2], state))
        y, _ = mixer.step(u[:, 2], pool, slots=slots)
        assert_result((y, pool[slots]), (exact[:, 2], state))


@pytest.mark.parametrize(
    ("config", "index_dtype", "padding_slot", "variant"),
    [
        (SISO, torch.int64, -1, "plain"),
        (MIMO, torch.int32, 0, "streaming"),
        slow(ODD, torch.int64, 0, "with hooks"),
    ],
)
def test_slots(backend_device, config, index_dtype, padding_slot, variant, monkeypatch):
    mixer = make(config, backend_device)
    if variant == "streaming":
        monkeypatch.setattr(planning, "streams", lambda *_: True)
    if variant == "with hooks":
        mixer.in_proj.register_forward_hook(lambda *_: None)
    limits = torch.iinfo(index_dtype)
    # Cut to 32 bits, the last two would be rows of the pool.
    outside = [5, -2, limits.max, limits.min, min(2**32 + 2, limits.max)]
    values = [4, padding_slot, 1, padding_slot, *outside]
    slots = torch.tensor(values, dtype=index_dtype, device=backend_device).repeat_interleave(2)[::2]
    u, pool = tokens(mixer, len(values), 3), poisoned_pool(mixer, 5)
    live, skipped = [0, 2], [1, *range(3, len(values))]
    pool[[4, 1]] = prefilled(mixer, u[live, :1])
    u[skipped] = torch.nan
    for position in (1, 2):
        y, result = mixer.step(u[:, position], pool, slots=slots, padding_slot=padding_slot)
    exact, state = truth(mixer, u[live])
    assert result is pool
    assert_result((y[live], pool[[4, 1]]), (exact[:, 2], state))
    assert not y[skipped].any()
    assert all(tensor.isnan().all() for tensor in pool[[0, 2, 3]])


@pytest.mark.parametrize(
    ("config", "index_dtype", "is_packed"),
    [
        (SISO, torch.int64, True),
        (MIMO, torch.int32, False),
        slow(SISO | {"d_state": 66}, torch.int64, False),
    ],
)
def test_a_prefill_on_slots(backend_device, config, index_dtype, is_packed):
    mixer = make(config, backend_device)
    # Cut to 32 bits, the last would be a row of the pool.
    values = [3, 0, 1, 4, -1, min(2**32 + 2, torch.iinfo(index_dtype).max)]
    slots = torch.tensor(values, dtype=index_dtype, device=backend_device).repeat_interleave(2)[::2]
    u, pool = tokens(mixer, 6, 4), poisoned_pool(mixer, 4)
    live, skipped = [0, 2], [1, 3, 4, 5]
    pool[[3, 1]] = prefilled(mixer, u[live, :1])
    offsets = 3 * torch.arange(7, device=backend_device) if is_packed else None
    given = u[:, 1:].reshape(1, 18, -1) if is_packed else u[:, 1:]
    y, result = mixer(given, pool, offsets, slots=slots, padding_slot=0)
    y, (exact, state) = y.view(6, 3, -1), truth(mixer, u[live])
    assert result is pool
    assert_result((y[live], pool[[3, 1]]), (exact[:, 1:], state))
    assert_near(y[skipped], truth(mixer, u[skipped, 1:])[0], 1e-5)
    assert all(tensor.isnan().all() for tensor in pool[[0, 2]])


def test_a_prefill_on_slots_has_a_gradient_but_its_pool_has_none(device):
    mixer = make(SISO, device)
    u, pool = tokens(mixer, 1, 5).requires_grad_(), mixer.empty_cache(2)
    slots = torch.tensor([1], device=device)
    y, _ = mixer(u, pool, slots=slots)
    found, wanted = (torch.autograd.grad(t.sum(), u)[0] for t in (y, truth(mixer, u)[0]))
    assert_near(found, wanted, 3e-5)
    assert not any(tensor.requires_grad for tensor in pool)
    with pytest.raises(RuntimeError, match="has no gradient"):
        mixer(u, mixer(u)[1], slots=slots)


def test_a_padding_slot_keeps_its_values(backend_device):
    mixer = make(SISO, backend_device)
    u = tokens(mixer, 2, 2)
    pool = prefilled(mixer, u[:, :1])
    before, slots = pool.clone(), torch.tensor([1, 1], device=backend_device)
    y, _ = mixer.step(u[:, 1], pool, slots=slots, padding_slot=1)
    assert not y.any()
    assert all(map(torch.equal, pool, before))
    assert not mixer.step(u[:, 1], mixer.empty_cache(0), slots=slots)[0].any()


@pytest.mark.parametrize("batch", [2, 65])
def test_bad_slots_leave_the_pool(device, batch):
    mixer = make(SISO, device)
    token, slots = tokens(mixer, batch, 1), torch.arange(batch, device=device)
    pool = prefilled(mixer, tokens(mixer, 3, 1))
    before, uneven = pool.clone(), Mamba3Cache(pool.angle[:2], pool.ssm, pool.k, pool.v)
    for cache, options, error, message in [
        (pool, {"slots": slots.tolist()}, TypeError, "slots must be a tensor, got list"),
        (pool, {"slots": slots.float()}, TypeError, "slots must have dtype torch.int32 or"),
        (pool, {"slots": slots[1:]}, ValueError, rf"slots must have shape \({batch},\)"),
        (pool, {"slots": slots[:, None]}, ValueError, "slots must have shape"),
        (pool, {"slots": slots.to("meta")}, ValueError, "slots must be on device"),
        (pool, {"slots": slots, "padding_slot": None}, TypeError, "padding_slot must be of type"),
        (pool, {"slots": slots, "padding_slot": 2**63}, ValueError, "padding_slot must be at most"),
        (None, {"slots": slots}, TypeError, "cache must be a Mamba3Cache, got NoneType"),
        (uneven, {"slots": slots}, ValueError, r"cache.angle must have shape \(3,"),
    ]:
        for call in (mixer, mixer.step):
            with pytest.raises(error, match=message):
                call(token, cache, **options)
    assert all(map(torch.equal, pool, before))


@pytest.mark.unsanitized
@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
@torch.no_grad()
def test_slots_compile(device, backend):
    torch.compiler.reset()
    mixer = make(SISO, device)
    u, pool, slots = tokens(mixer, 2, 2), mixer.empty_cache(4), torch.tensor([3, 0], device=device)

    @torch.compile(fullgraph=True, backend=backend)
    def decode(u):
        mixer(u[:, :1], pool, slots=slots)
        return mixer.step(u[:, 1], pool, slots=slots)[0]

    y = decode(u)
    exact, state = truth(mixer, u)
    assert_result((y, pool[slots]), (exact[:, 1], state))


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("batch", [3, 9, 70])
@torch.no_grad()
def test_a_graph_follows_its_slots(batch):
    mixer, graph = make(MIMO, "cuda"), torch.cuda.CUDAGraph()
    u, pool = tokens(mixer, batch, 3), mixer.empty_cache(batch)
    token, slots = u[:, 0].clone(), torch.full((batch,), -1, device="cuda")
    mixer.step(token, pool, slots=slots)
    with torch.cuda.graph(graph):
        y, _ = mixer.step(token, pool, slots=slots)
    for each in u.unbind(1):
        slots.copy_(torch.randperm(batch))
        token.copy_(each[slots])
        graph.replay()
    exact, state = truth(mixer, u)
    assert_result((y, pool), (exact[slots, -1], state))


@pytest.mark.gpu
@pytest.mark.unsanitized
@torch.no_grad()
def test_a_graph_of_a_prefill_follows_its_slots():
    mixer, graph = make(SISO, "cuda"), torch.cuda.CUDAGraph()
    u, pool, slots = tokens(mixer, 2, 9), mixer.empty_cache(4), torch.full((2,), -1, device="cuda")
    mixer(u, pool, slots=slots)
    with torch.cuda.graph(graph):
        y, _ = mixer(u, pool, slots=slots)
    slots.copy_(torch.tensor([3, 1]))
    graph.replay()
    assert_result((y, pool[slots]), truth(mixer, u))


def test_autocast_with_slots(device):
    mixer = make(SISO, device)
    u, pool, slots = tokens(mixer, 2, 2), mixer.empty_cache(3), torch.tensor([2, 0], device=device)
    with torch.autocast(device, torch.bfloat16):
        mixer(u[:, :1], pool, slots=slots)
        y, _ = mixer.step(u[:, 1], pool, slots=slots)
    assert_near(y, truth(mixer, u)[0][:, 1], 2 * TOLERANCE[torch.bfloat16])


def step_inputs(d_model, batch, dtype, is_mimo=False, stride=1):
    with torch.device("meta"):
        mixer = Mamba3Mixer(d_model, is_mimo=is_mimo, dtype=dtype)
        token = torch.empty(batch, d_model * stride, dtype=dtype)[:, ::stride]
        weights, slots = (mixer.in_proj.weight, mixer.out_proj.weight), torch.arange(batch)
        return *mixer._layer(), token, *weights, *mixer.empty_cache(128), slots, -1


def test_up_to_64_rows_are_one_call():
    pytest.importorskip("triton")
    mixer = make(SISO, "cpu")
    for batch, count in ((5, 3), (64, 3), (65, 1)):
        with only_planning() as launches:
            mixer.step(tokens(mixer, batch, 1), mixer.empty_cache(batch))
        # The last is the update for another size of state.
        assert len(launches) == count + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "d_model", "batch", "dtype", "is_mimo", "stride"),
    [
        (90, 1024, 64, torch.bfloat16, True, 1),
        (90, 2048, 16, torch.float16, False, 1),
        (90, 2048, 64, torch.bfloat16, False, 2),
        (90, 2048, 64, torch.float32, False, 1),
        (80, 1024, 64, torch.bfloat16, True, 1),
        (86, 2048, 64, torch.bfloat16, False, 1),
        (100, 2048, 64, torch.bfloat16, False, 1),
        (120, 1024, 16, torch.bfloat16, False, 1),
    ],
)
def test_slots_and_batches_compile_without_spills(arch, d_model, batch, dtype, is_mimo, stride):
    check_plan(ops.STEP_SLOTS, GPUS[arch], *step_inputs(d_model, batch, dtype, is_mimo, stride))


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90, 120])
def test_the_copies_of_slots_compile_without_spills(arch):
    pool = Mamba3Mixer(1024, is_mimo=True, dtype=torch.bfloat16, device="meta").empty_cache(2)
    inputs = torch.arange(2, device="meta"), -1, *pool
    check_plan(ops.READ_SLOTS, GPUS[arch], *inputs)
    check_plan(ops.WRITE_SLOTS, GPUS[arch], *inputs, *pool)
