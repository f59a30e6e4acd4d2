import pytest
import torch

from benchmarks.cases import pruning_truth
from benchmarks.cases.pruning_truth import KINDS, matrices
from fastkern.pruning import NO_RANK, estimate_prune_counts, sketch_rank


def check(A, rtol=None):
    """Far stricter than the promise, which allows 1% around the threshold."""
    found = sketch_rank(A, rtol=rtol)
    assert (found.shape, found.dtype) == (A.shape[:-2], torch.int64)
    low, high = (pruning_truth.rank(A, rtol, margin) for margin in (1.001, 0.999))
    assert ((low <= found) & (found <= high)).all(), (found, low)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_spectrum(backend_device, kind):
    found = check(matrices(kind, 2, 45, 100).to(backend_device))
    assert (found.min() == 45) == (kind == "uniform")


@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 2), (1, 9), (40, 3), (16, 17), (128, 130), (140, 131)]
)
def test_sizes(backend_device, shape):
    check(matrices("geometric", 1, *shape).to(backend_device))


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("shape", [(16, 77, 196), (8, 128, 576), (3, 576, 256), (1, 1030, 1100)])
@pytest.mark.parametrize("kind", KINDS)
def test_real_sizes_and_repeatability(kind, shape):
    A = matrices(kind, *shape).cuda()
    assert torch.equal(check(A), sketch_rank(A))


def test_many_values_just_below_the_largest(backend_device):
    # Estimates by powers put the largest too low, and count the last value.
    values = torch.tensor([1, *[0.97] * 60, 0.0995], device=backend_device)
    assert sketch_rank(values.diag(), rtol=0.1) == 61


def test_batch_shapes_and_strides(backend_device):
    A = matrices("low-rank", 6, 10, 14).to(backend_device)
    check(A[0])
    check(A.view(2, 3, 10, 14).permute(1, 0, 3, 2)[..., ::2, :])
    check(A[:1].expand(2, 10, 14))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes_and_rtol(backend_device, dtype):
    A = matrices("low-rank", 1, 12, 20).to(backend_device, dtype)
    check(A)
    assert check(A, rtol=0.02) == 6


def test_any_scale(backend_device):
    A = matrices("repeated", 1, 6, 8).to(backend_device)
    for scales, dtype in (([1e-40, 1e37], torch.float32), ([1e-300, 1e300], torch.float64)):
        scaled = A * torch.tensor(scales, dtype=dtype, device=A.device)[:, None, None]
        assert sketch_rank(scaled).tolist() == [3, 3]


def test_zero_and_empty_matrices(backend_device):
    for shape in [(2, 3, 4), (2, 0, 4), (2, 3, 0), (0, 3, 4)]:
        assert sketch_rank(torch.zeros(shape, device=backend_device)).tolist() == [0] * shape[0]


@pytest.mark.parametrize("side", [5, 130])
def test_nan_and_inf_mark_only_their_matrix(backend_device, side):
    A = torch.eye(side, device=backend_device).repeat(3, 1, 1)
    A[0, 0, 2], A[2, -1, 1] = torch.nan, -torch.inf
    assert sketch_rank(A).tolist() == [NO_RANK, side, NO_RANK]


def test_prune_counts(device):
    P = torch.eye(5, 20, device=device).repeat(3, 1, 1)
    P[1], P[2, 0, 0] = 0, torch.nan
    found = estimate_prune_counts(P, 20)
    assert (found.tolist(), found.dtype) == ([7, 10, 0], torch.int32)
    assert estimate_prune_counts(P, 1).tolist() == [0, 0, 0]


def test_sketching_arguments_and_random_state_do_not_matter(device):
    A, state = matrices("flat", 2, 20, 30).to(device).requires_grad_(), torch.get_rng_state()
    assert torch.equal(sketch_rank(A, n_iter=0, oversample=0), sketch_rank(A, 9, 99))
    assert torch.equal(torch.get_rng_state(), state)


def test_bad_input(device):
    A = torch.ones(3, 4, device=device)
    for call, error, message in [
        (lambda: sketch_rank([[1.0]]), TypeError, "A must be a tensor, got list"),
        (lambda: sketch_rank(A[0]), ValueError, r"A must have shape .* got \(4,\)"),
        (lambda: sketch_rank(A.int()), TypeError, "A must have dtype"),
        (lambda: sketch_rank(A, rtol=0), ValueError, "rtol must be at least 1e-07 .* got 0"),
        (lambda: sketch_rank(A, rtol=torch.nan), ValueError, "rtol must be at least"),
        (lambda: estimate_prune_counts(A, -1), ValueError, "n_vis_tokens must be at least 0"),
    ]:
        with pytest.raises(error, match=message):
            call()
