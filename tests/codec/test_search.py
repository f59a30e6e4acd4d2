import pytest
import torch

from fastkern import codec
from fastkern.codec import native_search, reference, search


def errors(vectors, codebooks, indices):
    return (reference.sum_entries(codebooks, indices) - vectors).square().sum(1)


@pytest.fixture
def rebuilt():
    native_search.library.cache_clear()
    yield
    native_search.library.cache_clear()


@pytest.mark.parametrize("beam", [1, 3, 32, 256])
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_both_searches_find_the_same(monkeypatch, bits, beam):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    vectors, codebooks = torch.randn(8, 203).T, codec.default_codebooks(bits)
    found = native_search.beam_search(native_search.library(), vectors, codebooks, beam)
    expected = search.portable_search(vectors, codebooks, beam)
    same = errors(vectors, codebooks, found).isclose(errors(vectors, codebooks, expected), 1e-3)
    assert same.sum() >= 200


@pytest.mark.parametrize("find", [search.beam_search, search.portable_search])
def test_each_item_of_a_batch_has_its_own_codebooks(device, find):
    vectors = torch.randn(3, 100, 8, device=device)
    codebooks = torch.randn(3, 4, 256, 8, device=device)
    expected = [find(*item, 8) for item in zip(vectors, codebooks, strict=True)]
    assert (find(vectors, codebooks, 8) == torch.stack(expected)).all(1).sum() >= 297


def test_a_full_beam_over_two_stages_is_exhaustive():
    vectors, codebooks = torch.randn(20, 8), codec.default_codebooks(2).float()
    sums = (codebooks[0, :, None] + codebooks[1]).flatten(0, 1)
    found = errors(vectors, codebooks, search.beam_search(vectors, codebooks, 256))
    torch.testing.assert_close(found.sqrt(), torch.cdist(vectors, sums).amin(1), atol=1e-3, rtol=0)


def test_values_that_are_not_finite_spoil_no_other_vector():
    vectors, codebooks = torch.randn(4, 8), codec.default_codebooks(3)
    expected = search.beam_search(vectors, codebooks, 32)
    vectors[0], vectors[1], vectors[2] = torch.nan, torch.inf, 1e30
    assert torch.equal(search.beam_search(vectors, codebooks, 32)[:, 3], expected[:, 3])


@pytest.mark.slow
def test_the_build_for_any_cpu_finds_the_same(monkeypatch, rebuilt):
    vectors, codebooks = torch.randn(200, 8), codec.default_codebooks(4)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    found = native_search.beam_search(native_search.library(), vectors, codebooks, 32)
    assert (found == search.portable_search(vectors, codebooks, 32)).all(0).sum() >= 197


def test_without_a_compiler_one_warning_says_so(monkeypatch, tmp_path, rebuilt):
    monkeypatch.setenv("FASTKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    vectors, codebooks = torch.randn(9, 8), codec.default_codebooks(2)
    with pytest.warns(RuntimeWarning, match="encoding on a CPU is slower") as caught:
        found = [search.beam_search(vectors, codebooks, 4) for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(found[1], search.portable_search(vectors, codebooks, 4))
