import pytest
import torch

from benchmarks.cases import pruning_truth
from benchmarks.harness import errors
from fastkern.pruning import sparse_vision_attn
from fastkern.pruning.planning import scores


def make(device, dtype, batch, patches, kept, texts, width):
    tokens = (torch.randn(batch, n, width, device=device).to(dtype) for n in (patches, texts))
    return *tokens, torch.randint(patches, (batch, kept), device=device)


def check(*inputs, **options):
    found, exact = sparse_vision_attn(*inputs, **options), pruning_truth.scores(*inputs)
    assert (found.shape, found.dtype) == (exact.shape, inputs[0].dtype)
    assert ((found - exact).abs() <= 0.5 * errors.ulp(exact, found.dtype) + 5e-6).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tile", range(3))
@pytest.mark.slow
def test_every_tile(backend_device, monkeypatch, dtype, tile):
    tiles = scores.score_tiles
    monkeypatch.setattr(scores, "score_tiles", lambda *sizes: [sorted(tiles(*sizes))[tile]])
    # Sizes of its own keep another tile's program from being replayed.
    check(*make(backend_device, dtype, 2, 50, 33 + tile, 19, 776))


@pytest.mark.parametrize("width", [1, 7, 1027])
def test_any_width_and_strides(backend_device, width):
    patches, text, kept = make(backend_device, torch.float32, 2, 9, 12, 5, width)
    check(patches, text, kept.int())
    check(patches.mT.contiguous().mT, text[:1].expand_as(text), kept[:, ::2])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(8, 576, 127, 77, 1024), (4, 2000, 900, 300, 4096)])
def test_real_sizes(size):
    check(*make("cuda", torch.float32, *size))


def test_portable_path_ignores_reduced_precision(device):
    with torch.autocast(device):
        check(*make(device, torch.float32, 2, 9, 4, 5, 300), use_triton=False)


def test_nothing_kept(device):
    assert sparse_vision_attn(*make(device, torch.float32, 2, 9, 0, 5, 8)).shape == (2, 0, 5)


@pytest.mark.parametrize("index", [-1, 9, 2**32 + 1, -(2**63)])
def test_an_index_outside_the_patches(backend_device, request, index):
    patches, text, kept = make(backend_device, torch.float32, 2, 9, 3, 5, 8)
    kept[1, 1] = index
    for use_triton in (False, True):
        if backend_device == "cuda" or (use_triton and "interpreter" in request.node.name):
            found = sparse_vision_attn(patches, text, kept, use_triton)
            assert found.isnan().sum(2).tolist() == [[0, 0, 0], [0, 5, 0]]
        else:
            with pytest.raises(
                IndexError, match=rf"kept_indices must lie in \[0, 9\), got {index}"
            ):
                sparse_vision_attn(patches, text, kept, use_triton)


@pytest.mark.slow
@pytest.mark.unsanitized
def test_compiles_and_has_gradients(device):
    *tokens, kept = make(device, torch.float32, 2, 9, 12, 5, 8)
    leaves = [t.requires_grad_() for t in tokens]
    functions = torch.compile(sparse_vision_attn, fullgraph=True), sparse_vision_attn
    wanted = torch.autograd.grad(pruning_truth.scores(*leaves, kept).square().sum(), leaves)
    for function in functions:
        found = torch.autograd.grad(function(*leaves, kept).square().sum(), leaves)
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("use_triton", [False, True])
def test_bad_input(device, use_triton):
    patches, text, kept = make(device, torch.float32, 2, 9, 3, 5, 8)
    for inputs, error, message in [
        ((patches[0], text, kept), ValueError, "patch_tokens must have shape"),
        (
            (patches, text[..., 1:], kept),
            ValueError,
            r"\(batch=2, tokens, width=8\), got \(2, 5, 7",
        ),
        ((patches, text.half(), kept), TypeError, "text_embeds must have dtype"),
        ((patches, text.to("meta"), kept), ValueError, "text_embeds must be on device"),
        ((patches, text, kept[:1]), ValueError, "kept_indices must have shape"),
        ((patches, text, kept.float()), TypeError, "kept_indices must have dtype"),
        ((patches, text, [0]), TypeError, "kept_indices must be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            sparse_vision_attn(*inputs, use_triton)
