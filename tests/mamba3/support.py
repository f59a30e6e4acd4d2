import json
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.cases import mamba3_truth
from fastkern.mamba3 import Mamba3Mixer

GOLDEN_CASES = ["siso_basic", "siso_norm_groups", "mimo_basic", "mimo_norm_groups"]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
SISO = {"d_model": 16, "d_state": 16, "headdim": 16}
MIMO = SISO | {"is_mimo": True, "mimo_rank": 4, "chunk_size": 16, "is_outproj_norm": True}
both_kinds = pytest.mark.parametrize("config", [SISO, MIMO], ids=["SISO", "MIMO"])


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def golden(case):
    """A case's constructor arguments and tensors, made by mamba-ssm's own references."""
    with np.load(Path(__file__).with_name("golden.npz")) as file:
        own = {key.removeprefix(f"{case}/"): file[key] for key in file if key.startswith(case)}
    tensors = {key: torch.from_numpy(value) for key, value in own.items() if value.ndim}
    weights = {key[6:]: value for key, value in tensors.items() if key.startswith("param/")}
    return json.loads(str(own["config"])), weights, tensors


def make(config, device, dtype=torch.float32, kind=Mamba3Mixer):
    return mamba3_truth.randomize(kind(**config, device=device, dtype=dtype))


def tokens(mixer, batch, length):
    return torch.randn(batch, length, mixer.d_model).to(mixer.B_norm.weight)


def truth(mixer, u, projected=None):
    """`projected` gives the input projection's values as they were rounded.

    A cache's angle sums every token's rounding error, and turns its ssm and k. No output shows
    that, but a long sequence's cache can be compared only from the same projection.
    """
    weights = dict(mixer.named_parameters())
    if projected is not None:
        exact = u.double() @ weights["in_proj.weight"].double().T
        u = exact + (projected - exact).detach()
        weights["in_proj.weight"] = torch.eye(u.shape[-1], device=u.device)
    options = mixer.sizes.groups, mixer.a_activation, mixer.A_floor
    return mamba3_truth.recurrence(weights, u, *options)


def assert_near(found, exact, tolerance):
    assert found.shape == exact.shape
    exact = exact.to(found.device, torch.promote_types(exact.dtype, torch.float64))
    error = ((found - exact).norm() / exact.norm().clamp(min=1e-300)).item()
    assert error <= tolerance


def assert_result(result, wanted, tolerance=None):
    (y, (angle, *others)), (exact, (exact_angle, *exact_others)) = result, wanted
    tolerance = tolerance or TOLERANCE[y.dtype]
    assert_near(y, exact, tolerance)
    assert ((angle >= 0) & (angle <= 2 * torch.pi)).all()
    assert_near((1j * angle.double()).exp(), (1j * exact_angle.double()).exp(), 3 * tolerance)
    for found, value in zip(others, exact_others, strict=True):
        assert_near(found, value, 3 * tolerance)


def decoded(mixer, u, cache):
    outputs = []
    for token in u.split(1, 1):
        y, cache = mixer.step(token, cache)
        outputs.append(y)
    return torch.cat(outputs, 1), cache
