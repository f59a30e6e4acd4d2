"""The mixer under vmap, torch.export and torch.compile, and on DTensors."""

import contextlib

import pytest
import torch
from torch import nn
from torch.export import Dim

from fastkern.mamba3 import Mamba3Cache, ops
from tests.distributed import fake_mesh
from tests.mamba3.support import MIMO, SISO, assert_near, assert_result, make, slow, tokens, truth

pytestmark = pytest.mark.unsanitized
_LAYER = (
    "Tensor dt_bias, Tensor D, Tensor B_bias, Tensor C_bias, Tensor? mimo_x, Tensor? mimo_z, "
    "Tensor? mimo_o, Tensor B_norm, Tensor C_norm, Tensor? norm, int headdim, int groups, "
    "int angles, int chunk_size, float A_floor, bool softplus"
)
_PREFILL = (
    f"{_LAYER}, Tensor projected, Tensor? cu_seqlens, "
    "Tensor? angle, Tensor? ssm, Tensor? k, Tensor? v"
)


class Step(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer = mixer

    def forward(self, token, angle, ssm, k, v):
        return self.mixer.step(token, Mamba3Cache(angle, ssm, k, v))[0]


def joined(cache):
    return [tensor.flatten(0, 1) for tensor in cache]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad], ids=["grad", "no_grad"])
def test_vmap(device, mode):
    mixer = make(MIMO, device)
    u = tokens(mixer, 6, 7).requires_grad_()

    def continued(rows):
        return mixer(rows[:, 4:], mixer(rows[:, :4])[1])

    with mode():
        y, cache = torch.vmap(continued)(u.view(3, 2, 7, -1))
    exact, state = truth(mixer, u)
    assert_result((y.flatten(0, 1), joined(cache)), (exact[:, 4:], state))
    if mode is not torch.no_grad:
        found, wanted = (torch.autograd.grad(t.square().sum(), u)[0] for t in (y, exact[:, 4:]))
        assert_near(found, wanted, 3e-5)


@torch.no_grad()
def test_vmap_of_packed_sequences_and_steps(device):
    mixer = make(SISO, device)
    u, offsets = tokens(mixer, 6, 4), torch.tensor([0, 3, 6], device=device)

    def decoded(rows):
        _, cache = mixer(rows[:, :3].reshape(1, 6, -1), cu_seqlens=offsets)
        return mixer.step(rows[:, 3], cache)

    y, cache = torch.vmap(decoded)(u.view(3, 2, 4, -1))
    exact, state = truth(mixer, u)
    assert_result((y.flatten(0, 1), joined(cache)), (exact[:, 3], state))


@pytest.mark.parametrize("strict", [False, slow(True)])
@torch.no_grad()
def test_export_with_a_dynamic_batch_and_length(device, strict):
    mixer = make(SISO, device)
    batch, length = Dim("batch", max=64), Dim("length", max=512)

    def exported(module, arguments, shapes):
        return torch.export.export(module, arguments, dynamic_shapes=shapes, strict=strict).module()

    prefill = exported(mixer, (tokens(mixer, 2, 8),), [{0: batch, 1: length}])
    step = exported(Step(mixer), (tokens(mixer, 2, 1), *mixer.empty_cache(2)), [{0: batch}] * 5)
    for u in (tokens(mixer, 1, 2), tokens(mixer, 7, 70)):
        y, cache = prefill(u[:, :-1])
        y = torch.cat([y, step(u[:, -1:], *cache)], 1)
        assert_result((y, cache), truth(mixer, u))


@torch.no_grad()
def test_export_with_a_cache_and_dynamic_offsets(device):
    mixer, count = make(SISO, device), Dim("sequences", max=64)
    example = tokens(mixer, 1, 8), mixer.empty_cache(2), torch.tensor([0, 3, 8], device=device)
    shapes = [{1: Dim("length", max=512)}, [{0: count}] * 4, {0: count + 1}]
    prefill = torch.export.export(mixer, example, dynamic_shapes=shapes).module()
    u, offsets = tokens(mixer, 3, 7), torch.tensor([0, 5, 10, 15], device=device)
    y, cache = prefill(u[:, 2:].reshape(1, 15, -1), mixer(u[:, :2])[1], offsets)
    exact, state = truth(mixer, u)
    assert_result((y.view(3, 5, -1), cache), (exact[:, 2:], state))


@torch.no_grad()
def test_no_decay_floor_recompiles(device):
    torch.compiler.reset()
    mixer = make(SISO, device)
    u = tokens(mixer, 1, 3)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def decoded(u):
        return mixer.step(u[:, 2], mixer(u[:, :2])[1])[0]

    for floor in range(10):
        mixer.A_floor = floor + 0.5
        assert_near(decoded(u), truth(mixer, u)[0][:, 2], 1e-5)


def test_a_dtensor_sharded_by_batch_rows(device):
    from torch.distributed.tensor import DTensor, Shard, distribute_module

    plain, mixer = make(SISO, device), make(SISO, device)
    local = tokens(plain, 3, 6)
    exact, state = truth(plain, local)
    with fake_mesh(device) as mesh:
        distribute_module(mixer, mesh)
        u = DTensor.from_local(local, mesh, [Shard(0)])
        first, cache = mixer(u[:, :3])
        second, cache = mixer(u[:, 3:5], cache)
        third, cache = mixer.step(u[:, 5:], cache)
        assert {t.placements for t in (first, second, third, *cache)} == {(Shard(0),)}
        y = torch.cat([t.to_local() for t in (first, second, third)], 1)
        assert_result((y, [t.to_local() for t in cache]), (exact, state))


def test_the_schemas_that_exported_programs_hold():
    def written(prefix):
        names = [prefix + name for name in ("angle", "ssm", "k", "v")]
        return ", ".join(f"Tensor({name}!) {name}" for name in names)

    weights = "Tensor? in_weight, Tensor? out_weight"
    for name, schema in {
        "mamba3_prefill": f"({_PREFILL}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        "mamba3_prefill_into": f"({_PREFILL}, {written('new_')}) -> Tensor",
        "mamba3_step": f"({_LAYER}, Tensor token, {weights}, {written('')}) -> Tensor",
    }.items():
        assert str(getattr(torch.ops.fastkern, name).default._schema) == f"fastkern::{name}{schema}"


@torch.no_grad()
def test_the_released_prefill_fills_its_buffers(device):
    mixer = make(MIMO, device)
    u, cache = tokens(mixer, 2, 5), mixer.empty_cache(2)
    inputs = *mixer._layer(), mixer.in_proj(u), None, *[None] * 4
    y = torch.ops.fastkern.mamba3_prefill_into(*inputs, *cache)
    assert_result((mixer.out_proj(y), cache), truth(mixer, u))


def test_a_prefill_takes_padded_rows(backend_device):
    mixer = make(SISO, backend_device)
    u = tokens(mixer, 2, 3)
    padded = nn.functional.pad(mixer.in_proj(u), (0, 3))[..., :-3]
    y, *cache = ops.PREFILL.traced(None, *mixer._layer(), padded, None, *[None] * 4)
    assert_result((mixer.out_proj(y), cache), truth(mixer, u))
