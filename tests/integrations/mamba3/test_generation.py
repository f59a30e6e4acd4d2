"""Caches, padding and `generate`."""

import copy

import pytest
import torch

from tests.backends import BACKENDS, ops_interpreted
from tests.integrations.mamba3.support import CASES, cache_of, golden_model
from tests.mamba3.support import assert_near, slow

DETAILED = {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def new_cache():
    from fastkern.integrations.transformers import Mamba3ModelCache

    return Mamba3ModelCache()


def with_padding(ids, mask):
    """Each row's first tokens, spread over the places where `mask` is 1."""
    mask = torch.tensor(mask, device=ids.device)
    return ids.gather(1, (mask.cumsum(1) - 1).clamp(min=0)).where(mask == 1, 7), mask


@pytest.mark.parametrize("case", CASES)
def test_pieces_through_a_cache(device, case):
    model, ids, logits = golden_model(case, device)
    cache = new_cache()
    pieces = [model(piece, cache=cache).logits for piece in ids.split([1, 9, 1, 1, 8], 1)]
    assert_near(torch.cat(pieces, 1), logits, 1e-5)
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_one_row_steps_on_fastkern_kernels(backend, dtype, tolerance):
    model, ids, logits = golden_model("siso", "cuda" if backend == "cuda" else "cpu")
    cache = cache_of(model.to(dtype)(ids[:1, :19]))
    with ops_interpreted(backend == "interpreter"):
        assert_near(model(ids[:1, 19:], cache=cache).logits, logits[:1, 19:], tolerance)


@pytest.mark.parametrize("case", ["siso", "plain"])
@pytest.mark.parametrize("cuts", [[8], [2, 3, 1, 2]], ids=["at once", "in pieces"])
def test_padding_anywhere_changes_nothing(device, case, cuts):
    model, ids, logits = golden_model(case, device)
    padded, mask = with_padding(ids, [[0, 0, 1, 1, 1, 0, 1, 0], [0, 0, 0, 0, 0, 1, 0, 1]])
    cache, pieces = new_cache(), []
    for piece in padded.split(cuts, 1):
        end = cache.get_seq_length() + piece.shape[1]
        pieces.append(model(piece, mask[:, :end], past_key_values=cache).logits)
    found, following = torch.cat(pieces, 1), model(ids[[0, 1], [4, 2], None], cache=cache).logits
    for row, count in enumerate([4, 2]):
        own = torch.cat([found[row, mask[row] == 1], following[row]])
        assert_near(own, logits[row, : count + 1], 1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"prefill_chunk_size": 2}, {"use_cache": False}],
    ids=["greedy", "beams", "chunked", "uncached"],
)
def test_a_padded_batch_generates_as_its_rows_do_without_a_cache(device, options):
    model, ids, _ = golden_model("mimo", device)
    padded, mask = with_padding(ids, [[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]])
    options = options | DETAILED | {"max_new_tokens": 5, "output_scores": True}
    found = model.generate(padded, attention_mask=mask, **options)
    options |= {"use_cache": False, "prefill_chunk_size": None}
    for row, count in enumerate([5, 2]):
        alone = model.generate(ids[row, None, :count], **options)
        assert torch.equal(found.sequences[row, 5:], alone.sequences[0, count:])
        logits = torch.stack(found.logits).chunk(2, 1)[row]
        assert_near(logits, torch.stack(alone.logits), 1e-5)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_generation_continues_from_a_cache(device, name):
    model, ids, logits = golden_model("siso", device)
    cache = cache_of(model(ids[:, :12]))
    mask = torch.ones_like(ids)
    given = {name: copy.deepcopy(cache), "attention_mask": mask, "max_new_tokens": 2}
    found = model.generate(ids, **given, **DETAILED)
    assert_near(found.logits[0], logits[:, -1], 1e-5)
    assert (cache.get_seq_length(), given[name].get_seq_length()) == (12, 21)


def test_sampling_from_embeddings(device):
    model, ids, logits = golden_model("siso", device)
    options = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 2} | DETAILED
    found = model.generate(inputs_embeds=model.get_input_embeddings()(ids), **options)
    assert_near(found.logits[0], logits[:, -1].repeat_interleave(2, 0), 1e-5)


def test_a_cache_keeps_its_addresses(device):
    model, ids, logits = golden_model("siso", device)
    cache = cache_of(model(ids[:, 5:]))
    before = [tensor.data_ptr() for state in cache.states.values() for tensor in state]
    cache.reset()
    model(ids[:, :19], cache=cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    assert_near(model(ids[:, 19:].flip(0), cache=cache).logits, logits[:, 19:].flip(0), 1e-5)
    assert [tensor.data_ptr() for state in cache.states.values() for tensor in state] == before
    assert cache.get_seq_length() == 20


def test_rows_of_a_cache_can_be_repeated_and_chosen():
    model, ids, logits = golden_model("siso")
    cache = cache_of(model(ids[:, :19]))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([2]))
    assert_near(model(ids[1:, 19:], cache=cache).logits, logits[1:, 19:], 1e-5)


@pytest.mark.unsanitized
@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_a_static_cache_compiles_one_graph(device, backend):
    from transformers import CompileConfig

    def recording(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    model, ids, _ = golden_model("siso", device)
    graphs, options = [], {"max_new_tokens": 5} | DETAILED
    compile_config = CompileConfig(fullgraph=True, backend=recording, mode=None)
    compile_config._compile_all_devices = True
    for prompt in (ids, ids[:, :7]):
        found = model.generate(
            prompt, cache_implementation="static", compile_config=compile_config, **options
        )
        wanted = model.generate(prompt, **options)
        assert_near(torch.stack(found.logits), torch.stack(wanted.logits), 1e-5)
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("beams", [1, 2])
def test_a_static_cache_generates_through_a_cuda_graph(beams):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    model, ids, _ = golden_model("mimo", "cuda")
    for prompt in (ids, ids[:, :7]):
        options = {"max_new_tokens": 6, "num_beams": beams}
        found = model.generate(prompt, cache_implementation="static", **options)
        assert torch.equal(found, model.generate(prompt, **options))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("batch", [1, 2])
def test_a_step_in_a_graph(batch):
    (model, ids, logits), graph = golden_model("siso", "cuda"), torch.cuda.CUDAGraph()
    ids, logits = ids[:batch], logits[:batch]
    cache, token = cache_of(model(ids[:, :9])), ids[:, 9:10].clone()
    model(token, cache=cache)
    with torch.cuda.graph(graph):
        found = model(token, cache=cache).logits
    for position in range(10, 20):
        token.copy_(ids[:, position, None])
        graph.replay()
    assert_near(found, logits[:, 19:], 1e-5)
    assert cache.get_seq_length() == 20


def test_hidden_states_and_tuples():
    model, ids, logits = golden_model("siso")
    found, _, hidden = model(ids, output_hidden_states=True, logits_to_keep=2, return_dict=False)
    assert_near(found, logits[:, -2:], 1e-5)
    assert len(hidden) == 3
    assert torch.equal(hidden[0], model.get_input_embeddings()(ids))
    assert_near(model.lm_head(hidden[2]), logits, 1e-5)


def test_bad_input_leaves_the_cache():
    from transformers import DynamicCache

    model, ids, logits = golden_model("siso")
    cache, restarting = cache_of(model(ids[:, :19])), torch.arange(20)[None] % 10
    for call, error, message in [
        (lambda: model(cache=cache), ValueError, "either input_ids or inputs_embeds"),
        (lambda: model(ids[0], cache=cache), ValueError, r"input_ids must be \(batch, length"),
        (lambda: model(ids[:1], cache=cache), ValueError, "the batch's 1 rows, got 2"),
        (lambda: model(ids[:1, :1], ids[:1], cache=cache), ValueError, "the batch's 1 rows"),
        (lambda: model(ids, ids[:, 1:], cache=cache), ValueError, "attention_mask must have"),
        (lambda: model(ids, None, ids[:, 1:], cache), ValueError, "position_ids must have"),
        (lambda: model(ids, None, restarting, cache), ValueError, "position_ids restart"),
        (lambda: model(ids, cache=DynamicCache()), TypeError, "must be a Mamba3ModelCache"),
        (lambda: model(ids, cache=cache, past_key_values=cache), TypeError, "got both"),
        (lambda: cache.crop(1), NotImplementedError, "only its last state"),
        (lambda: model.generate(ids, cache_implementation="offloaded"), ValueError, "'static'"),
        (lambda: model.generate(ids, prompt_lookup_num_tokens=2), ValueError, "assisted"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_near(model(ids[:, 19:], cache=cache).logits, logits[:, 19:], 1e-5)
