"""`QuantizedExperts` against transformers' own experts with the same, restored weights."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn

import fastkern
from fastkern import codec
from fastkern.codec import QuantizedExperts
from fastkern.codec.targets import find_targets
from tests.backends import BACKENDS, ops_interpreted
from tests.codec.support import relative_error
from tests.machine_code import variants

transformers = pytest.importorskip("transformers")

EXPERTS, HIDDEN = 4, 48
SIZES = {"hidden_size": HIDDEN, "intermediate_size": 40, "moe_intermediate_size": 40}
SIZES |= dict.fromkeys(("num_local_experts", "n_routed_experts"), EXPERTS)
KINDS = {
    "plain": ("mixtral", "MixtralExperts"),
    "transposed, interleaved and biased": ("gpt_oss", "GptOssExperts"),
    "ungated": ("nemotron_h", "NemotronHExperts"),
}


def dense_experts(kind="plain", dtype=torch.float32):
    family, name = KINDS[kind]
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = transformers.AutoConfig.for_model(family)
    config.update(SIZES | {"_experts_implementation": "eager"})
    experts = getattr(module, name)(config)
    torch.manual_seed(0)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.2)
    return experts.to(dtype)


def quantized(dense, bits=2):
    return QuantizedExperts.from_experts(dense, bits, beam=1)


def routed(tokens=5, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights, index = torch.rand(tokens, EXPERTS, generator=generator).topk(2)
    x = torch.randn(tokens, HIDDEN, generator=generator)
    return x.to(device, dtype), index.to(device), weights.to(device)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_results_and_gradients_match_the_dense_module(backend, kind):
    device, dense = "cuda" if backend == "cuda" else "cpu", dense_experts(kind)
    layer = quantized(dense, bits=4)
    restored = layer.dequantize()
    for name, original in dense.state_dict().items():
        assert relative_error(restored[name], original) < 0.02
    dense.load_state_dict(restored)

    def results(module, x, index, weights):
        out = module(x.requires_grad_(), index, weights.requires_grad_())
        return out, *torch.autograd.grad(out.square().sum(), (x, weights))

    x, index, weights = routed(dtype=torch.float16, device=device)
    wanted = results(dense.to(device, torch.float64), x.double(), index, weights.double())
    with ops_interpreted(backend == "interpreter"):
        found = results(layer.to(device, torch.float16), x, index, weights)
    assert found[0].dtype == torch.float16
    for ours, exact in zip(found, wanted, strict=True):
        assert relative_error(ours, exact) < 3e-3**2


def test_a_norm_after_each_expert_is_kept():
    dense = dense_experts()
    if not hasattr(dense, "has_post_expert_norm"):
        pytest.skip("this transformers has no such experts")

    class Normed(type(dense)):
        def _apply_post_expert_norm(self, rows, experts):
            return rows + self.shift(experts)

    dense.__class__, dense.has_post_expert_norm = Normed, True
    dense.shift, dense.config._experts_implementation = nn.Embedding(EXPERTS, HIDDEN), "batched_mm"
    layer, (x, index, weights) = quantized(dense), routed()
    dense.load_state_dict(layer.dequantize() | {"shift.weight": layer.shift.weight})
    torch.testing.assert_close(layer(x, index, weights), dense(x, index, weights))
    assert not layer(x, index + EXPERTS, weights).any()


@pytest.mark.parametrize("unknown", [-1, EXPERTS])
def test_an_unknown_expert_adds_nothing(unknown):
    layer = quantized(dense_experts("transposed, interleaved and biased"))
    x, index, weights = routed()
    index[:, 1] = unknown
    torch.testing.assert_close(layer(x, index, weights), layer(x, index[:, :1], weights[:, :1]))


def test_no_tokens():
    x, index, weights = routed(tokens=0)
    out = quantized(dense_experts())(x.requires_grad_(), index, weights)
    assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == (0, HIDDEN)


def test_autocast():
    layer, inputs = quantized(dense_experts("transposed, interleaved and biased")), routed()
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(*inputs)
    assert found.dtype == torch.float32
    assert 1e-8 < relative_error(found, layer(*inputs)) < 1e-3


def test_casting_copying_and_pickling_keep_the_weights():
    layer, inputs = quantized(dense_experts()), routed()
    wanted = layer(*inputs)
    for other in (copy.deepcopy(layer).bfloat16().float(), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(*inputs), wanted)


def test_one_compiled_graph_serves_any_token_count():
    layer = quantized(dense_experts("transposed, interleaved and biased"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (300, "fail_on_recompile")):
        x, *routing = routed(tokens)
        with torch.compiler.set_stance(stance):
            results = [module(x.requires_grad_(), *routing) for module in (compiled, layer)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in results))


def test_nothing_compiles_after_a_warm_up():
    layer = quantized(dense_experts(dtype=torch.float16))
    with variants() as seen:
        fastkern.warmup(layer, batch=[1, 8], length=range(1, 200))
        warm = set(seen)
        for tokens in (1, 8, 40, 1000):
            layer(*routed(tokens, torch.float16))
    assert seen == warm


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [1, 40, 1000])
def test_a_cuda_graph_follows_the_routing(tokens):
    layer = quantized(dense_experts(dtype=torch.bfloat16)).cuda()
    inputs, others = (routed(tokens, torch.bfloat16, "cuda", seed) for seed in range(2))
    wanted, graph = layer(*others), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = layer(*inputs)
    for tensor, other in zip(inputs, others, strict=True):
        tensor.copy_(other)
    graph.replay()
    assert torch.equal(found, wanted)


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, torch.zeros(5, HIDDEN).half(), TypeError, "hidden_states must have dtype"),
        (0, torch.zeros(1, 5, HIDDEN), ValueError, r"hidden_states must have shape \(tokens, 48\)"),
        (1, torch.zeros(5, 2), TypeError, "top_k_index must have dtype"),
        (1, torch.zeros(4, 2).long(), ValueError, r"top_k_index must have shape \(5, 1 or more\)"),
        (1, torch.zeros(5, 2, device="meta").long(), ValueError, "top_k_index must be on"),
        (2, torch.zeros(5, EXPERTS), ValueError, r"top_k_weights must have shape \(5, 2\)"),
        (2, None, TypeError, "top_k_weights must be a"),
    ],
)
def test_bad_input(position, value, error, message):
    inputs = list(routed())
    inputs[position] = value
    with pytest.raises(error, match=message):
        quantized(dense_experts())(*inputs)


def test_packed_weights_must_fit():
    dense = dense_experts()
    up, down = ([codec.encode(w, 2, beam=1) for w in each] for each in dense.parameters())
    other_seed = codec.encode(dense.down_proj[3], 2, beam=1, seed=1)
    for weights, message in (
        ((up[:3], down), "up must hold 4 packed weights, got 3"),
        ((down, down), r"up\[0\] must have shape \(80, 48\), got \(48, 40\)"),
        ((up, [*down[:3], other_seed]), r"down\[3\] must have the signs of down\[0\]"),
    ):
        with pytest.raises(ValueError, match=message):
            QuantizedExperts(dense, *weights)
    with pytest.raises(TypeError, match="such as MixtralExperts, got Linear"):
        QuantizedExperts(nn.Linear(1, 1), up, down)


def test_experts_that_may_work_differently_are_left():
    changed, extended = dense_experts(), dense_experts()
    changed.__class__ = type("Doubled", (type(changed),), {"forward": lambda self, x, *_: 2 * x})
    extended.temperature = nn.Parameter(torch.ones(()))
    report = codec.quantize_model(nn.ModuleList([changed, extended]), 2)
    assert report.left["0"] == "Doubled has a forward of its own"
    assert "temperature" in report.left["1"]


@pytest.mark.parametrize("kind", KINDS)
def test_calibration_gets_each_weights_inputs(kind):
    dense, (x, index, weights) = dense_experts(kind), routed()
    index[index == 3] = EXPERTS
    ((target,), _) = find_targets(nn.Sequential(dense))
    inputs, total = target.inputs((x, index, weights), {}), torch.zeros_like(x)
    assert [rows.shape[1] for rows in inputs] == [weight.shape[1] for weight in target.weights]
    for expert in range(EXPERTS):
        tokens, places = torch.where(index == expert)
        assert torch.equal(inputs[expert], x[tokens])
        result = inputs[EXPERTS + expert] @ target.weights[EXPERTS + expert].T
        result = result + dense.down_proj_bias[expert] if dense.has_bias else result
        total[tokens] += result * weights[tokens, places, None]
    torch.testing.assert_close(total, dense(x, index % EXPERTS, weights * (index < EXPERTS)))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_whole_model_is_quantised_saved_and_loaded(family, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, vocab_size=50, hidden_size=HIDDEN)
    config.update(SIZES | {"num_experts_per_tok": 2})
    torch.manual_seed(0)
    model, fresh = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    tokens = torch.arange(12)[None]
    dense = model(tokens).logits
    report = codec.quantize_model(model, 4, beam=1)
    assert "model.layers.0.mlp.experts" in report.quantized
    assert max(parameter.ndim for parameter in model.parameters()) == 2
    assert relative_error(model(tokens).logits, dense) < 0.05
    codec.save(model, tmp_path / "model")
    assert torch.equal(codec.load(fresh, tmp_path / "model")(tokens).logits, model(tokens).logits)
