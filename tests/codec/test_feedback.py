import pytest
import torch

from benchmarks.cases import codec_truth
from fastkern import codec
from fastkern.codec import encoder, feedback, grid


def inputs(tokens, columns, device="cpu"):
    mixing = torch.randn(columns, columns) * torch.logspace(0, -2, columns)[:, None]
    return (torch.randn(tokens, columns) @ mixing).to(device)


def output_error(weight, x, bits=3, **options):
    found = codec_truth.weight(*codec.encode(weight, bits, **options))
    x, weight = x.double(), weight.double()
    return ((x @ (found - weight).T).square().sum() / (x @ weight.T).square().sum()).item()


@pytest.mark.parametrize("columns", [128, 100, 328])
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_hessian_cuts_the_error_on_other_inputs(device, bits, columns):
    weight, x = torch.randn(24, columns, device=device), inputs(4096, columns, device)
    seen, unseen = x.chunk(2)
    calibrated = output_error(weight, unseen, bits, hessian=seen.T @ seen)
    assert calibrated < 0.4 * output_error(weight, unseen, bits)


@pytest.mark.parametrize(
    ("columns", "last_size"), [(328, 1), pytest.param(2080, 4, marks=pytest.mark.slow)]
)
def test_each_pass_of_descent_cuts_the_error(device, monkeypatch, columns, last_size):
    weight, x = torch.randn(16, columns, device=device), inputs(4096, columns, device)
    weight[:, 2048:] *= last_size
    errors = []
    for passes in range(3):
        monkeypatch.setattr(feedback, "_DESCENT_PASSES", passes)
        errors.append(output_error(weight, x, hessian=x.T @ x, beam=4))
    assert errors[2] < errors[1] < 0.995 * errors[0]


def test_narrow_rows_keep_the_best_of_several_encodings(device, monkeypatch):
    weight, x = torch.randn(64, 96, device=device), inputs(1024, 96, device)
    several = output_error(weight, x, hessian=x.T @ x, beam=4)
    assert feedback.row_gains(4096) == (1,)
    monkeypatch.setattr(feedback, "row_gains", lambda width: (1,))
    assert several < 0.95 * output_error(weight, x, hessian=x.T @ x, beam=4)


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_equal_eigenvalues_give_the_plain_error(monkeypatch, scale):
    monkeypatch.setattr(feedback, "row_gains", lambda width: (1,))
    weight, x = torch.randn(32, 256), torch.eye(256)
    assert output_error(weight, x, hessian=scale * x) == pytest.approx(
        output_error(weight, x), 0.02
    )


def test_a_massive_channel_does_not_drown_the_others():
    weight, x = torch.randn(24, 128), inputs(2048, 128)
    sink = torch.zeros(1, 128).index_fill(1, torch.tensor(5), 3e4)
    usual = output_error(weight, x, hessian=x.T @ x)
    assert output_error(weight, x, hessian=x.T @ x + sink.T @ sink) < 1.5 * usual


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("tokens", [1, 20, 1000])
def test_a_singular_hessian_keeps_the_weights_close(dtype, tokens):
    weight, x = torch.randn(24, 128), inputs(tokens, 128)
    x[:, ::3] = 0
    hessian = (x.T @ x).to(dtype)
    assert output_error(weight, x, hessian=hessian) < 0.5 * output_error(weight, x)
    assert output_error(weight, torch.eye(128), hessian=hessian) < 0.15


def test_rows_of_zeros_stay_zero():
    weight, x = torch.randn(4, 64) * torch.tensor([1, 0, 1e-30, 1e30])[:, None], inputs(256, 64)
    found = codec_truth.weight(*codec.encode(weight, 4, hessian=x.T @ x))
    assert not found[1].any()
    errors = (found - weight).norm(dim=1) / weight.double().norm(dim=1)
    assert errors[[0, 2, 3]].max() < 0.3


def test_chunks_join_as_one(monkeypatch):
    weight, x = torch.randn(150, 96), inputs(512, 96)
    whole = output_error(weight, x, hessian=x.T @ x)
    monkeypatch.setattr(encoder, "_FEEDBACK_WEIGHTS_AT_ONCE", 1)
    assert output_error(weight, x, hessian=x.T @ x) == pytest.approx(whole, 0.02)


@pytest.mark.parametrize("hessian", [None, pytest.param(torch.eye(2560), marks=pytest.mark.slow)])
def test_groups_get_scales_of_their_own_only_if_they_differ(hessian):
    weight = torch.randn(4, 2560)
    packed = codec.encode(weight, 3, hessian=hessian)
    assert grid.is_on_grid(packed.codebooks, packed.scales)
    weight[:, 2048:] *= 4
    packed = codec.encode(weight, 3, hessian=hessian)
    assert not grid.is_on_grid(packed.codebooks, packed.scales)


def test_uneven_groups_keep_their_accuracy():
    weight = torch.randn(4, 4096) * torch.tensor([1, 30]).repeat_interleave(2048)
    errors = (codec_truth.weight(*codec.encode(weight, 3)) - weight).view(4, 2, -1)
    assert (errors.square().mean((0, 2)) / torch.tensor([1, 900])).max() < 0.027


@pytest.mark.parametrize(
    ("hessian", "error", "message"),
    [
        ([[1.0]], TypeError, "hessian must be a tensor, got list"),
        (torch.eye(8).long(), TypeError, "hessian must have dtype"),
        (torch.eye(4), ValueError, r"hessian must have shape \(8, 8\), got \(4, 4\)"),
        (torch.eye(8, device="meta"), ValueError, "hessian must hold values"),
        (torch.eye(8) / 0, ValueError, "hessian must be finite, got 64"),
        (torch.ones(8, 8).triu(), ValueError, "hessian must be symmetric"),
        (-torch.eye(8), ValueError, "hessian must be positive semi-definite"),
        (3 - 2 * torch.eye(8), ValueError, "hessian must be positive semi-definite"),
    ],
)
def test_bad_hessians(hessian, error, message):
    with pytest.raises(error, match=message):
        codec.encode(torch.ones(2, 8), 2, hessian=hessian)
