from itertools import accumulate

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from fastkern.pruning import pack_varlen_batch, packed_to_padded, unpack_varlen_batch
from tests.backends import ops_interpreted


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def check(request):
    def check(make):
        token_list = make("cuda" if request.param == "cuda" else "cpu")
        # On a GPU, only the first call of all is checked in Python.
        for _ in range(2):
            with ops_interpreted(request.param == "emulator"):
                packed, offsets = pack_varlen_batch(token_list)
            torch.testing.assert_close(packed, torch.cat(token_list), rtol=0, atol=0)
            assert (offsets.dtype, offsets.device) == (torch.int32, packed.device)
            assert offsets.tolist() == [0, *accumulate(map(len, token_list))]

    return check


def sequences(lengths, width, device, dtype=torch.float32):
    return [(50 * torch.rand(n, width, device=device)).to(dtype) for n in lengths]


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(96, torch.float32), (7, torch.bfloat16), (3, torch.int8), (1, torch.int64)],
)
def test_widths_dtypes_and_empty_sequences(check, width, dtype):
    check(lambda device: sequences([0, 30, 0, 0, 1, 17, 0], width, device, dtype))


@pytest.mark.parametrize(("lengths", "width"), [([0, 0], 8), ([2, 3], 0)])
def test_nothing_to_copy(check, lengths, width):
    check(lambda device: sequences(lengths, width, device))


@pytest.mark.parametrize("count", [1, 16, 17, 121, 1003])
def test_any_number_of_sequences(check, count):
    check(lambda device: sequences([i % 3 for i in range(1, count + 1)], 4, device))


def test_strides(check):
    def views(device):
        x = torch.randn(8, 16, device=device)
        return x[:3, :8], x[::2, 1:9], x[:, :5].T, x[0, ::2].expand(2, 8)

    check(views)


def test_lazy_negation_is_applied(device):
    x = torch.randn(3, 4, device=device)
    assert torch.equal(pack_varlen_batch([x, x._neg_view()])[0], torch.cat([x, -x]))


@pytest.mark.unsanitized
@pytest.mark.slow
def test_compiles_and_has_gradients(device):
    token_list = [t.requires_grad_() for t in sequences([2, 0, 3], 4, device)]
    for pack in (pack_varlen_batch, torch.compile(pack_varlen_batch, fullgraph=True)):
        packed, offsets = pack(token_list)
        assert offsets.tolist() == [0, 2, 2, 5]
        found = torch.autograd.grad(packed.square().sum() / 2, token_list)
        torch.testing.assert_close(found, token_list)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_packing_can_be_captured_so_it_never_waits():
    token_list, graph = sequences([5, 300], 768, "cuda"), torch.cuda.CUDAGraph()
    pack_varlen_batch(token_list)
    with torch.cuda.graph(graph):
        packed, offsets = pack_varlen_batch(token_list)
    token_list[1].normal_()
    graph.replay()
    assert torch.equal(packed, torch.cat(token_list))
    assert offsets.tolist() == [0, 5, 305]


@pytest.mark.parametrize("lengths", [[3, 0, 5, 0], [0, 0]])
def test_unpacking(device, lengths):
    token_list = sequences(lengths, 4, device)
    packed, offsets = pack_varlen_batch(token_list)
    views = unpack_varlen_batch(packed, offsets)
    torch.testing.assert_close(views, token_list)
    assert all(view._base is packed for view in views)
    padded, is_real = packed_to_padded(packed, offsets)
    assert torch.equal(padded, pad_sequence(token_list, batch_first=True))
    assert torch.equal(unpack_varlen_batch(packed, offsets.long(), pad_to_max=True), padded)
    assert is_real.tolist() == [[i < n for i in range(max(lengths))] for n in lengths]


def test_bad_lists(device):
    x = torch.ones(2, 4, device=device)
    pack_varlen_batch([x, x])
    for token_list, error, message in [
        ([], ValueError, "token_list must hold at least one tensor"),
        (x, TypeError, "token_list must be a list of tensors, got Tensor"),
        ([x, None], TypeError, r"token_list\[1\] must be a tensor"),
        ([x[0]], ValueError, r"token_list\[0\] must have shape"),
        ([x, x[:, 1:]], ValueError, r"token_list\[1\] must have shape \(length, width=4\)"),
        ([x, x.half()], TypeError, r"token_list\[1\] must have dtype"),
        ([x, x.to("meta")], ValueError, r"token_list\[1\] must be on device"),
        ([x[:1].expand(2**30, 4)] * 2, ValueError, "at most 2147483647 rows"),
    ]:
        with pytest.raises(error, match=message):
            pack_varlen_batch(token_list)


@pytest.mark.parametrize("unpack", [unpack_varlen_batch, packed_to_padded])
@pytest.mark.parametrize("offsets", [[1, 5], [0, 4], [0, 6], [0, 7, 5], [], [[0, 5]]])
def test_offsets_that_do_not_fit(device, unpack, offsets):
    with pytest.raises(ValueError, match=r"cu_seqlens must (rise from 0 to 5|have shape)"):
        unpack(torch.ones(5, 2, device=device), torch.tensor(offsets, device=device).int())
