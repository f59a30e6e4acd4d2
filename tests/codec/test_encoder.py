import pytest
import torch

from benchmarks.cases import codec_truth
from benchmarks.cases.codec import MAX_MSE
from benchmarks.harness import memory
from fastkern import codec
from fastkern.codec import encoder, reference
from tests.codec.support import relative_error


def restored(weight, bits=2, **options):
    return codec_truth.weight(*codec.encode(weight, bits, **options))


def test_format_constants():
    assert (codec.D_SUB, codec.CB_BITS, codec.BITS_PER_STAGE) == (8, 8, 1)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_error_on_gaussians(device, bits):
    weight = torch.randn(64, 2048, device=device)
    assert 4.0**-bits < relative_error(restored(weight, bits), weight) <= MAX_MSE[bits]


def test_a_wider_beam_is_more_accurate(device):
    weight = torch.randn(8, 2048, device=device)
    greedy, narrow, wide = (relative_error(restored(weight, 4, beam=n), weight) for n in (1, 4, 32))
    assert greedy > 1.1 * narrow > 1.2 * wide


@pytest.mark.parametrize("width", [1, 7, 576, 5120, 11008, 14336])
def test_rotation_is_orthogonal(width):
    x, signs = torch.randn(5, width), 2 * torch.randint(2, (width,), dtype=torch.int8) - 1
    rotated = reference.rotate(x, signs)
    torch.testing.assert_close(rotated @ rotated.T / width, x @ x.T / width)
    torch.testing.assert_close(reference.rotate_back(rotated, signs), x)


def test_outliers_are_spread(device):
    weight = torch.randn(16, 576, device=device)
    weight[:, ::97] *= 50
    assert relative_error(restored(weight), weight) < 0.13


def test_rows_of_any_size_keep_their_accuracy(device):
    sizes = torch.tensor([1e-35, 1e30, 1, 0, 0, 1e-7, 7e4, 0], device=device)
    weight = torch.randn(8, 576, device=device) * sizes[:, None]
    for size, found, exact in zip(sizes, restored(weight), weight, strict=True):
        assert relative_error(found, exact) < 0.12 if size else not found.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_ends_of_each_dtype(device, dtype):
    limits = torch.finfo(dtype)
    for size in (0, limits.tiny, limits.max):
        weight = (torch.randn(4, 64, device=device).sign() * size).to(dtype)
        layer = codec.QuantizedLinear(codec.encode(weight, 4), None, torch.float16)
        assert all(tensor.isfinite().all() for tensor in layer.packed)
        found = layer.dequantize(dtype)
        assert relative_error(found, weight) < 0.02 if size else not found.any()


def test_seeded_and_independent_of_global_state(device):
    weight = torch.randn(4, 100, device=device)
    state = torch.get_rng_state()
    first, again, other = (codec.encode(weight, 2, seed=seed) for seed in (1, 1, 2))
    assert all(map(torch.equal, first, again))
    assert not torch.equal(first.signs, other.signs)
    assert torch.equal(torch.get_rng_state(), state)


def test_chunks_join_as_one(monkeypatch):
    weight = torch.randn(150, 96)
    whole = restored(weight)
    monkeypatch.setattr(encoder, "_CPU_WEIGHTS_AT_ONCE", 1)
    assert relative_error(restored(weight), whole) < 1e-4


@pytest.mark.slow
def test_training_improves_on_its_start():
    weight = torch.randn(64, 2048)
    books = (codec.train_codebooks(2, rounds=n, progress=False) for n in (0, 6))
    start, refined = (relative_error(restored(weight, codebooks=b), weight) for b in books)
    assert refined < start < 0.1


def test_progress(monkeypatch, capsys):
    monkeypatch.setattr(encoder, "_QUIET_SECONDS", 0)
    codec.encode(torch.randn(4, 64), 2, progress=False)
    assert not capsys.readouterr().err
    codec.encode(torch.randn(4, 64), 2)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bits": 5}, ValueError, "bits must be 2, 3 or 4, got 5"),
        ({"bits": 2.0}, ValueError, "bits must be 2, 3 or 4, got 2.0"),
        ({"beam": 0}, ValueError, "beam must be at least 1, got 0"),
        ({"weight": [1.0]}, TypeError, "weight must be a tensor, got list"),
        ({"weight": torch.ones(8)}, ValueError, r"weight must have shape .* got \(8,\)"),
        ({"weight": torch.ones(0, 8)}, ValueError, r"weight must have 1 to .* got \(0, 8\)"),
        ({"weight": torch.ones(2, 8).long()}, TypeError, "weight must have dtype"),
        ({"weight": torch.ones(2, 8) / 0}, ValueError, "weight must be finite, got 16"),
        ({"codebooks": codec.default_codebooks(3)}, ValueError, r"codebooks must have shape \(2,"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        codec.encode(**{"weight": torch.ones(2, 8), "bits": 2} | changes)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_memory_is_bounded():
    weight = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    assert memory.peak_bytes(lambda: codec.encode(weight, 2, progress=False)) < 1e9
