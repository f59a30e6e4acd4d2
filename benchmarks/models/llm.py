"""Quantised language models in transformers: Llama-3-8B's shape, and Qwen3-30B-A3B's experts.

A size is batch x context, or a count of tokens for the experts. A variant has the bits, and may
have `layers=N`, `tiny` for a CPU's sizes, and `compiled`, which applies to every implementation.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import llm
from benchmarks.harness import measuring, suite, tracks
from benchmarks.harness.case import Binder, Calls, Case, Inputs, Unsupported, find_op
from benchmarks.harness.errors import Errors, Truth
from benchmarks.models import common

# The third call of a model under "reduce-overhead" is the first to replay its graph.
_CALLS_TO_REPLAY = 3
_STEPS_IN_A_ROW = 20
_CACHE_MARGIN = 16
_ROUTINGS = 20
# One seed's KL moves by up to a tenth with the luck of its roundings.
_SEEDS = 4
# `batched_mm` copies an expert for each pair: 38 GB at 512 tokens.
_MAX_BATCHED_TOKENS = 64


class _Quantized(common.Model):
    libraries, runs_on = ("transformers",), "codec"

    @property
    def bits(self) -> int:
        return int(re.search(r"(\d)bit", self.variant)[1])

    def has(self, word: str) -> bool:
        return word in self.variant.split()


class Llama(_Quantized):
    """`llama_prefill` takes the context, and `llama_decode` the token after it."""

    has_latency = True

    @property
    def sizes(self) -> dict[str, int]:
        sizes = llm.TINY_LLAMA if self.has("tiny") else llm.LLAMA_3_8B
        cut = re.search(r"layers=(\d+)", self.variant)
        return sizes | {"num_hidden_layers": int(cut[1])} if cut else sizes

    @property
    def max_error(self) -> float:
        # Each layer adds its own roundings to bf16.
        return 0.02 * self.sizes["num_hidden_layers"] ** 0.5

    def accepts_peer(self, errors: Errors, truth: Truth) -> bool:
        """Humming's error includes its own quantisation, so its layers are checked one by one."""
        return errors.relative_l2 < 2

    @property
    def bytes_moved(self) -> int:
        sizes, hidden = self.sizes, self.sizes["hidden_size"]
        shared = hidden * sizes["num_key_value_heads"] // sizes["num_attention_heads"]
        layer = hidden * (2 * hidden + 2 * shared + 3 * sizes["intermediate_size"])
        head = hidden * sizes["vocab_size"] * self.dtype.itemsize
        return sizes["num_hidden_layers"] * layer * self.bits // 8 + head

    @property
    def rates(self) -> dict[str, float]:
        return {"tokens/s": self.size[0] if self.op == "llama_decode" else math.prod(self.size)}

    def inputs(self, device: torch.device) -> Inputs:
        find_op("codec", "QuantizedLinear")
        if self.has("compiled"):
            # Each implementation compiles `_logits` anew, and Dynamo allows eight of those.
            torch.compiler.reset()
        model = llm.llama(self.sizes, self.dtype, device)
        packed = llm.draw_packed([each.weight for each in llm.projections(model)], self.bits)
        shape = self.size[0], self.size[1] + (self.op == "llama_decode")
        generator = torch.Generator().manual_seed(1)
        tokens = torch.randint(self.sizes["vocab_size"], shape, generator=generator)
        return tokens.to(device), model, packed

    def truth(self, inputs: Inputs) -> Truth:
        tokens, model, _ = inputs
        return common.exact(_logits(llm.in_fp32(model), tokens), self.dtype)

    def ours(self, inputs: Inputs) -> Calls:
        tokens, model, packed = inputs
        layers = [find_op("codec", "QuantizedLinear")(each, None, self.dtype) for each in packed]
        quantized = llm.with_layers(model, layers)
        # With nothing left to encode, it only tells the layers of their siblings.
        find_op("codec", "quantize_model")(quantized, self.bits, ["lm_head"])
        return self._bind(quantized, tokens)

    def eager(self, inputs: Inputs) -> Calls:
        return self._bind(inputs[1], inputs[0])

    def peers(self) -> dict[str, Binder]:
        return {
            "Humming": functools.partial(self._humming, rotates=False),
            "Humming, rotated": functools.partial(self._humming, rotates=True),
        }

    def _humming(self, inputs: Inputs, rotates: bool) -> Calls:
        tokens, model, _ = inputs
        layers = [llm.HummingLinear(p.weight, self.bits, rotates) for p in llm.projections(model)]
        return self._bind(llm.with_layers(model, layers), tokens)

    def _bind(self, model: Any, tokens: Tensor) -> Calls:
        from transformers import StaticCache

        context = self.size[1]
        cache = StaticCache(model.config, max_cache_len=context + _CACHE_MARGIN)
        with torch.no_grad():
            _logits(model, tokens[:, :context], None, cache)
        start = context if self.op == "llama_decode" else 0
        lengths = [layer.cumulative_length for layer in cache.layers]
        starts = [torch.full_like(length, start) for length in lengths]
        new_tokens, step = tokens[:, start:].contiguous(), _logits
        # As in `generate`, the model gets its mask ready-made.
        visible = tokens.new_ones(tokens.shape[1], context + _CACHE_MARGIN, dtype=torch.bool).tril()
        mask = visible[start:].repeat(len(tokens), 1, 1, 1)
        if self.has("compiled"):
            step = torch.compile(step, mode="reduce-overhead", fullgraph=True, dynamic=False)

        @torch.no_grad()
        def call() -> Tensor:
            # One launch turns the cache back, so that every call meets the same context.
            torch._foreach_copy_(lengths, starts)
            return step(model, new_tokens, mask, cache)

        if not self.has("compiled"):
            return Calls(call)
        for _ in range(_CALLS_TO_REPLAY):
            call()
        # Back to back, the host prepares a step while the GPU runs the last. Latency has both.
        return common.whole(call)._replace(in_a_row=_STEPS_IN_A_ROW)


def _logits(model: Any, tokens: Tensor, mask: Tensor | None = None, cache: Any = None) -> Tensor:
    # The cache goes by position, because transformers has renamed its keyword.
    return model(tokens, mask, None, cache, use_cache=cache is not None, logits_to_keep=1).logits


class Experts(_Quantized):
    """One layer. Calls cycle through routings, so that none finds its experts in L2."""

    has_latency, max_error = True, 0.015

    @property
    def sizes(self) -> dict[str, int]:
        return llm.TINY_QWEN3_MOE if self.has("tiny") else llm.QWEN3_30B_A3B

    def inputs_to_plan(self) -> Inputs:
        """Fewer experts compile to the same kernels."""
        sizes = self.sizes | {"num_experts": 2, "num_experts_per_tok": 2}
        return self._inputs(sizes, torch.device("cpu"))

    @property
    def bytes_moved(self) -> int:
        """The weights of the experts that uniform routing is expected to reach."""
        sizes, count = self.sizes, self.sizes["num_experts"]
        reached = count * (1 - (1 - sizes["num_experts_per_tok"] / count) ** self.size[0])
        weights = 3 * sizes["hidden_size"] * sizes["moe_intermediate_size"]
        return round(reached * weights * self.bits / 8)

    def inputs(self, device: torch.device) -> Inputs:
        return self._inputs(self.sizes, device)

    def _inputs(self, sizes: dict[str, int], device: torch.device) -> Inputs:
        find_op("codec", "QuantizedExperts")
        if self.has("compiled"):
            torch.compiler.reset()
        (tokens,) = self.size
        dense = llm.qwen3_experts(sizes, self.dtype, device)
        packed = llm.draw_packed([*dense.gate_up_proj, *dense.down_proj], self.bits)
        routings = []
        for seed in range(_ROUTINGS):
            scores = self.normal(device, tokens, sizes["num_experts"], seed=2 + seed)
            best, index = scores.topk(sizes["num_experts_per_tok"])
            routings.append((index, best.softmax(-1)))
        return self.normal(device, tokens, sizes["hidden_size"]), routings, dense, packed

    def truth(self, inputs: Inputs) -> Truth:
        x, ((index, weights), *_), dense, _ = inputs
        exact = llm.with_implementation(copy.deepcopy(dense).double(), "eager")
        return common.exact(exact(x.double(), index, weights.double()), self.dtype)

    def ours(self, inputs: Inputs) -> Calls:
        *_, dense, packed = inputs
        up, down = packed[: dense.num_experts], packed[dense.num_experts :]
        return self._bind(find_op("codec", "QuantizedExperts")(dense, up, down), inputs)

    def eager(self, inputs: Inputs) -> Calls:
        """`grouped_mm`, which waits for the GPU except on Hopper and data-centre Blackwell."""
        x, _, dense, _ = inputs
        calls = self._bind(llm.with_implementation(dense, "grouped_mm"), inputs)
        major = torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else None
        return calls._replace(waits=major not in (9, 10))

    def peers(self) -> dict[str, Binder]:
        return {"batched_mm": self._batched}

    def _batched(self, inputs: Inputs) -> Calls:
        if self.size[0] > _MAX_BATCHED_TOKENS:
            raise Unsupported
        return self._bind(llm.with_implementation(inputs[2], "batched_mm"), inputs)

    def _bind(self, experts: nn.Module, inputs: Inputs) -> Calls:
        x, routings, *_ = inputs
        if self.has("compiled"):
            # The GPU's clock replays a CUDA graph of its own, as "reduce-overhead" would.
            experts = torch.compile(experts, fullgraph=True, dynamic=False)
        turns = itertools.cycle(routings)
        return Calls(lambda: experts(x, *next(turns)), verified=lambda: experts(x, *routings[0]))


class Encoding(_Quantized):
    """`quantize_model` of a tiny Llama, judged by its logits for other tokens.

    With `calibrated`, the size is that of the calibration too.
    """

    default_dtype, bytes_moved = torch.float32, 0

    @property
    def max_error(self) -> float:
        # Twice the error of one matrix of Gaussian weights, for each of two layers.
        return 4 * {2: 0.30, 3: 0.16, 4: 0.083}[self.bits]

    def inputs(self, device: torch.device) -> Inputs:
        offered = inspect.signature(find_op("codec", "quantize_model")).parameters
        if self.has("calibrated") and "calibration" not in offered:
            raise Unsupported("this commit's quantize_model takes no calibration")
        model, generator = llm.llama(llm.TINY_LLAMA, self.dtype, device), torch.Generator()
        generator.manual_seed(1)
        # As in a trained model, no one layer outweighs the residual stream, and some channels are
        # far larger than others.
        model.get_input_embeddings().weight.mul_(model.config.hidden_size**0.5)
        for gain in (each for each in model.parameters() if each.ndim == 1):
            sizes = torch.randn(gain.shape, generator=generator).exp()
            gain.copy_(sizes / sizes.square().mean().sqrt())
        vocabulary = model.config.vocab_size
        calibration, tokens = torch.randint(vocabulary, (2, *self.size), generator=generator)
        return tokens.to(device), calibration.to(device), model

    def truth(self, inputs: Inputs) -> Truth:
        tokens, _, model = inputs
        return common.exact(copy.deepcopy(model).double()(tokens).logits, self.dtype)

    def ours(self, inputs: Inputs) -> Calls:
        tokens, calibration, model = inputs
        options = {"calibration": calibration.split(4)} if self.has("calibrated") else {}

        def logits(seed: int) -> Tensor:
            quantized, quantize_model = copy.deepcopy(model), find_op("codec", "quantize_model")
            quantize_model(quantized, self.bits, ["lm_head"], seed=seed, progress=False, **options)
            return quantized(tokens).logits

        def both_logits() -> tuple[Tensor, Tensor]:
            return torch.stack([logits(seed) for seed in range(_SEEDS)]), model(tokens).logits

        return common.whole(both_logits)

    def comparable(self, result: Any) -> Tensor:
        return result[0][0]

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        quantized, dense = (logits.double().log_softmax(-1) for logits in result)
        divergence = (dense.exp() * (dense - quantized)).sum(-1).mean().item()
        return super().metrics(result, errors) | {"KL": divergence}


def named(name: str) -> Case:
    kinds = {"qwen3_experts": Experts, "llama_quantize": Encoding}
    return kinds.get(name.split()[0], Llama)(name)


_TINY = (
    "llama_decode 2x16 4bit tiny",
    "llama_prefill 1x32 4bit tiny",
    "qwen3_experts 4 4bit tiny",
)
_SIBLINGS = "llama_decode 1x4 4bit tiny layers=1"


def compare_cases(full: bool, on_gpu: bool) -> list[Case]:
    if not on_gpu:
        return [named(name) for name in _TINY]
    sizes = [
        *(f"llama_decode {batch}x128" for batch in (1, 8, 32, 64)),
        "llama_prefill 1x512",
        *(f"qwen3_experts {tokens}" for tokens in (1, 2, 4, 8, 64, 512, 4096)),
    ]
    bits = (4, 3, 2) if full else (4,)
    return [named(f"{size} {each}bit compiled") for each in bits for size in sizes]


class Gpu(suite.Recorded):
    """Two of Llama's layers with its head, and a layer of experts. Nothing is compiled."""

    params = (
        (
            *(f"llama_decode {batch}x128 4bit layers=2" for batch in (1, 8, 64)),
            "llama_prefill 1x512 4bit layers=2",
            *(f"qwen3_experts {tokens} 4bit" for tokens in (1, 8, 512)),
        ),
    )
    case, venue = staticmethod(named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = common.OnGpu.track_relative_error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time
    track_median_latency = tracks.median_latency


class Cpu(common.OnCpu):
    """Tiny models on the portable path."""

    case, params = staticmethod(named), (_TINY,)


class CpuEncoder(suite.Recorded):
    """What quantising costs a tiny model in accuracy, on a machine without a GPU."""

    params = (("llama_quantize 16x64 3bit", "llama_quantize 16x64 3bit calibrated"),)
    case, venue = staticmethod(named), measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance

    @tracks.in_unit("nats")
    def track_kl_divergence(self, *_: object) -> float:
        """Of the quantised model's next tokens from the dense model's, for each token."""
        return self.metric("KL")


class Simulated(suite.Tracks):
    """The experts' kernels in the simulators: those for decoding, prefill and restored weights.

    Llama's layer adds the launches that siblings share.
    """

    params = ((*(f"qwen3_experts {tokens} 4bit tiny" for tokens in (2, 32, 520)), _SIBLINGS),)
    case, venue = staticmethod(named), measuring.SIMULATORS

    track_within_tolerance = tracks.within_tolerance
    track_relative_error = common.OnGpu.track_relative_error


class Sm90(suite.SpillTracks):
    """The experts' and the siblings' kernels as compiled for an H100, which needs no GPU."""

    case = staticmethod(named)
    params = (("qwen3_experts 1 4bit", "qwen3_experts 2100 4bit", _SIBLINGS),)
