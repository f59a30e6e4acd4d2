"""`Mamba3`, called as mamba-ssm's blocks and its generation call their layer."""

import inspect
from dataclasses import dataclass, field

import pytest
import torch

from fastkern.mamba3 import Mamba3
from tests.mamba3.support import (
    GOLDEN_CASES,
    MIMO,
    SISO,
    assert_near,
    assert_result,
    both_kinds,
    golden,
    make,
    tokens,
    truth,
)


@dataclass
class InferenceParams:
    seqlen_offset: int = 0
    key_value_memory_dict: dict = field(default_factory=dict)


def layer_for(config, device):
    return make(config | {"layer_idx": 3}, device, kind=Mamba3)


def generated(layer, u, params, cuts):
    outputs = []
    for piece in u.split(cuts, 1):
        outputs.append(layer(piece, inference_params=params))
        params.seqlen_offset += piece.shape[1]
    return torch.cat(outputs, 1)


def test_arguments_are_in_the_order_of_mamba_ssm():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    layer = Mamba3(32)
    assert positional(Mamba3) == (
        "d_model d_state expand headdim ngroups rope_fraction dt_min dt_max dt_init_floor A_floor "
        "is_outproj_norm is_mimo mimo_rank fuse_pregate_headwise_norm chunk_size dropout layer_idx "
        "n_layer device dtype"
    )
    assert positional(layer.forward) == "u seq_idx cu_seqlens inference_params"
    assert positional(layer.step) == "u angle_state ssm_state k_state v_state"
    assert positional(layer.allocate_inference_cache) == "batch_size max_seqlen device dtype"
    assert (layer.d_inner, layer.nheads, layer.mimo_rank, layer.num_rope_angles) == (64, 1, 1, 32)


@pytest.mark.parametrize("case", GOLDEN_CASES)
def test_golden(device, case):
    config, weights, data = golden(case)
    layer, params = Mamba3(**config, layer_idx=0, a_activation="heavy_tail"), InferenceParams()
    layer.load_state_dict(weights)
    u = data["u"].to(device)
    assert_near(layer.to(device)(u), data["y"], 1e-5)
    y = generated(layer, u, params, [u.shape[1] - 5, 1, 3, 1])
    wanted = data["y"], [data[f"cache/{name}"] for name in ("angle", "ssm", "k", "v")]
    assert_result((y, params.key_value_memory_dict[0]), wanted)


@both_kinds
@torch.inference_mode()
def test_allocated_states_stay_put_and_serve_smaller_batches(device, config):
    layer = layer_for(config, device)
    states = layer.allocate_inference_cache(3, 100)
    params = InferenceParams(key_value_memory_dict={3: states})
    for batch in (3, 2):
        u, params.seqlen_offset = tokens(layer, batch, 6), 0
        y = generated(layer, u, params, [4, 1, 1])
        assert_result((y, [tensor[:batch] for tensor in states]), truth(layer, u))
    with pytest.raises(ValueError, match=r"must have shapes \[\(3,"):
        layer(tokens(layer, 4, 2), inference_params=InferenceParams(0, {3: states}))


def test_packed_sequences_then_steps(device):
    layer, params = layer_for(SISO, device), InferenceParams()
    u, offsets = tokens(layer, 2, 5), torch.tensor([0, 4, 8], device=device)
    first = layer(u[:, :4].reshape(1, 8, -1), None, offsets, params).view(2, 4, -1)
    states = params.key_value_memory_dict[3]
    second, *returned = layer.step(u[:, 4], *states)
    assert all(new is old for new, old in zip(returned, states, strict=True))
    assert_result((torch.cat([first, second[:, None]], 1), states), truth(layer, u))


def test_a_continuation_has_a_gradient_while_its_states_move_on(device):
    layer, params = layer_for(MIMO, device), InferenceParams()
    u = tokens(layer, 1, 9).requires_grad_()
    y = generated(layer, u, params, [3, 5, 1])
    found, wanted = (torch.autograd.grad(t[:, 3:8].sum(), u)[0] for t in (y, truth(layer, u)[0]))
    assert_near(found[:, 3:8], wanted[:, 3:8], 3e-5)


def test_offloaded(device):
    accelerate = pytest.importorskip("accelerate")
    layer, params = layer_for(MIMO, "cpu").requires_grad_(False), InferenceParams()
    u = tokens(layer, 1, 4)
    wanted, u = truth(layer, u), u.to(device)
    accelerate.cpu_offload(layer, torch.device(device))
    y = generated(layer, u, params, [3, 1])
    assert_result((y, params.key_value_memory_dict[3]), wanted)
    with pytest.raises(RuntimeError, match="called with inference_params"):
        layer.step(u[:, 0], *params.key_value_memory_dict[3])


def test_mistakes_are_named():
    with pytest.warns(UserWarning, match="did you mean 'headdim'") as seen:
        layer = Mamba3(32, head_dim=32)
    assert [warning.filename for warning in seen] == [__file__]
    u = tokens(layer, 1, 1)
    with pytest.raises(ValueError, match="built with a layer_idx"):
        layer(u, inference_params=InferenceParams())
    layer.layer_idx = 0
    with pytest.raises(ValueError, match="must hold the states of layer 0"):
        layer(u, inference_params=InferenceParams(seqlen_offset=5))
    with pytest.warns(UserWarning, match="did you mean 'slots'"):
        layer.step(u, *layer.allocate_inference_cache(1, 1), slot=None)
