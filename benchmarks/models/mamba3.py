"""A Mamba-3 language model of the published 1.5B shape: a generated token, and a training step.

A size is batch x context. A variant is SISO or MIMO, and may have `layers=N`, or `tiny` for a CPU.
"""

from __future__ import annotations

import copy
import importlib
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.cases import mamba3_truth
from benchmarks.harness import measuring, peers, suite, tracks
from benchmarks.harness.case import FLOOR, Binder, Calls, Case, Inputs, Unsupported, find_op
from benchmarks.harness.errors import Truth
from benchmarks.models import common

_SHAPE = {"d_model": 2048, "d_intermediate": 4096, "n_layer": 24, "vocab_size": 128256}
_TINY = {"d_model": 64, "d_intermediate": 128, "n_layer": 2, "vocab_size": 256}
_KINDS = {"SISO": {}, "MIMO": {"is_mimo": True, "mimo_rank": 4, "chunk_size": 16}}
_HEAD, _EMBEDDING = "lm_head.weight", "backbone.embedding.weight"
# Its gradient has passed through every layer.
_FIRST_PROJECTION = "backbone.layers.0.mixer.in_proj.weight"
# The float64 recurrence keeps every token's state for its backward pass.
_CHECKED_TOKENS = 40


def _exact_logits(weights: Mapping[str, Tensor], tokens: Tensor, layers: int) -> Tensor:
    """The model in float64, written from its definition and not from fastkern's code."""

    def normed(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weights[f"backbone.{name}.weight"].double(), 1e-5)

    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}

    x = weights[_EMBEDDING][tokens].double()
    for layer in (f"layers.{index}" for index in range(layers)):
        mixer, mlp = under(f"backbone.{layer}.mixer."), under(f"backbone.{layer}.mlp.")
        x = x + mamba3_truth.recurrence(mixer, normed(x, f"{layer}.norm"))[0]
        value, gate = F.linear(normed(x, f"{layer}.norm2"), mlp["fc1.weight"].double()).chunk(2, -1)
        x = x + F.linear(value * F.silu(gate), mlp["fc2.weight"].double())
    return F.linear(normed(x, "norm_f"), weights[_EMBEDDING].double())


def _loss(logits: Tensor, tokens: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, 1), F.pad(tokens[:, 1:], (0, 1), value=-100).flatten())


class _Mamba3(common.Model):
    libraries, runs_on = ("transformers",), "mamba3"

    @property
    def settings(self) -> dict[str, Any]:
        kind, *words = self.variant.split()
        shape = (_TINY if "tiny" in words else _SHAPE) | {"ssm_cfg": {"layer": "Mamba3"}}
        shape["ssm_cfg"] |= _KINDS[kind]
        cut = re.search(r"layers=(\d+)", self.variant)
        return shape | {"n_layer": int(cut[1])} if cut else shape

    @property
    def max_error(self) -> float:
        # Each layer adds its own roundings.
        return (1e-5 if self.dtype == torch.float32 else 0.02) * self.settings["n_layer"] ** 0.5

    def blank_model(self) -> Any:
        config = find_op("integrations.transformers", "Mamba3Config")(**self.settings)
        with torch.device("meta"):
            return find_op("integrations.transformers", "Mamba3ForCausalLM")(config)

    def weight_dtype(self, name: str) -> torch.dtype:
        return self.dtype if name.endswith("weight") else torch.float32

    @property
    def weight_bytes(self) -> int:
        parameters = self.blank_model().named_parameters()
        return sum(each.numel() * self.weight_dtype(name).itemsize for name, each in parameters)

    def inputs(self, device: torch.device) -> Inputs:
        model, generator, weights = self.blank_model(), torch.Generator(device).manual_seed(0), {}
        for name, blank in model.named_parameters():
            noise = torch.randn(blank.shape, generator=generator, device=device)
            if blank.ndim == 2:
                noise *= blank.shape[1] ** -0.5
            else:
                noise = noise - 4 if name.endswith("dt_bias") else 0.5 + 0.5 * noise
            weights[name] = noise.to(self.weight_dtype(name))
        model.load_state_dict(weights | {_HEAD: weights[_EMBEDDING]}, assign=True)
        model.tie_weights()
        vocabulary = model.config.vocab_size
        return torch.randint(vocabulary, self.size, generator=generator, device=device), model


class Decode(_Mamba3):
    """The context's last token as a step. Its GPU time is that of a CUDA graph's replay."""

    has_latency = True

    @property
    def state_bytes(self) -> int:
        layer = self.blank_model().backbone.layers[0].mixer.empty_cache(self.size[0])
        sizes = layer.angle.nbytes + layer.ssm.nbytes
        sizes += (layer.k.numel() + layer.v.numel()) * self.dtype.itemsize
        return self.settings["n_layer"] * sizes

    @property
    def bytes_moved(self) -> int:
        return self.weight_bytes + 2 * self.state_bytes

    @property
    def rates(self) -> dict[str, float]:
        return {"tokens/s": self.size[0]}

    def truth(self, inputs: Inputs) -> Truth:
        tokens, model = inputs
        logits = _exact_logits(model.state_dict(), tokens, self.settings["n_layer"])
        return common.exact(logits[:, -1:], self.dtype)

    @torch.no_grad()
    def ours(self, inputs: Inputs) -> Calls:
        tokens, model = inputs
        token = tokens[:, -1:].clone()
        cache = find_op("integrations.transformers", "Mamba3ModelCache")()
        model.eval()(tokens[:, :-1], cache=cache, logits_to_keep=1)
        unused = copy.deepcopy(cache)

        @torch.no_grad()
        def step(cache: Any) -> Tensor:
            return model(token, cache=cache).logits

        return Calls(lambda: step(cache), verified=lambda: step(copy.deepcopy(unused)))

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: self._floor}

    def _floor(self, inputs: Inputs) -> Calls:
        """One kernel reads as many bytes as the weights have, and one rewrites the state's."""
        weights, state = (
            torch.ones(size // 4, device=inputs[0].device)
            for size in (self.weight_bytes, self.state_bytes)
        )
        return Calls(lambda: (weights.sum(), state.neg_()))


class Train(_Mamba3):
    """Forward, backward and AdamW. The error is a gradient's, for the first row's first tokens."""

    @property
    def max_error(self) -> float:
        # A gradient passes each layer twice.
        return 2 * super().max_error

    @property
    def bytes_moved(self) -> int:
        return self.weight_bytes

    @property
    def rates(self) -> dict[str, float]:
        return {"tokens/s": math.prod(self.size)}

    @torch.enable_grad()
    def truth(self, inputs: Inputs) -> Truth:
        tokens, weights = inputs[0][:1, :_CHECKED_TOKENS], inputs[1].state_dict()
        leaf = weights[_FIRST_PROJECTION] = weights[_FIRST_PROJECTION].double().requires_grad_()
        loss = _loss(_exact_logits(weights, tokens, self.settings["n_layer"]), tokens)
        return common.exact(torch.autograd.grad(loss, leaf)[0], self.dtype)

    def ours(self, inputs: Inputs) -> Calls:
        return self._bind(inputs[1], inputs[0])

    def peers(self) -> dict[str, Binder]:
        return {"mamba-ssm": self._upstream}

    def _upstream(self, inputs: Inputs) -> Calls:
        tokens, ours = inputs
        library = importlib.import_module("mamba_ssm.models.mixer_seq_simple")
        # Its MIMO needs TileLang.
        if "SISO" not in self.variant or not tokens.is_cuda:
            raise Unsupported
        config = library.MambaConfig(**self.settings)
        model = library.MambaLMHeadModel(config, device=tokens.device, dtype=self.dtype)
        model.load_state_dict(ours.state_dict())
        peers.autotune_for("mamba_ssm", self.key)
        calls = self._bind(model, tokens)
        # Its kernels keep their first tuning, which must be for the timed size.
        calls.allocating()
        return calls

    def _bind(self, model: nn.Module, tokens: Tensor) -> Calls:
        # At a rate of 0 the optimiser does all its work, and every call meets the same weights.
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=0, fused=True)

        @torch.enable_grad()
        def step() -> None:
            _loss(model(tokens).logits, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()

        @torch.enable_grad()
        def gradient() -> Tensor:
            first = tokens[:1, :_CHECKED_TOKENS]
            loss = _loss(model(first).logits, first)
            return torch.autograd.grad(loss, model.get_parameter(_FIRST_PROJECTION))[0]

        return common.whole(step, verified=gradient)

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: self._floor}

    def _floor(self, inputs: Inputs) -> Calls:
        """The three products of each linear layer."""
        tokens, model = inputs
        weights = [each.weight.detach() for each in model.modules() if isinstance(each, nn.Linear)]
        widths = {size for weight in weights for size in weight.shape}
        rows = {width: self.normal(tokens.device, tokens.numel(), width) for width in widths}

        def products() -> None:
            for weight in weights:
                gradient, x = (rows[size] for size in weight.shape)
                for left, right in ((x, weight.T), (gradient, weight), (gradient.T, x)):
                    torch.mm(left, right)

        return common.whole(products)


def named(name: str) -> Case:
    return (Train if name.startswith("mamba3_train") else Decode)(name)


_ON_CPU = ("mamba3_decode 2x8 SISO tiny fp32", "mamba3_train 2x32 MIMO tiny fp32")


def compare_cases(full: bool, on_gpu: bool) -> list[Case]:
    sizes = "mamba3_decode 1x8", "mamba3_decode 64x8", "mamba3_train 4x2048"
    kinds = _KINDS if full else ["SISO"]
    on_device = [f"{size} {kind}" for kind in kinds for size in sizes]
    return [named(name) for name in (on_device if on_gpu else _ON_CPU)]


class GpuDecode(suite.Recorded):
    """A token of two layers and the head."""

    params = (tuple(f"mamba3_decode {batch}x8 SISO layers=2" for batch in (1, 64)),)
    case, venue = staticmethod(named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = common.OnGpu.track_relative_error
    track_gpu_time = tracks.gpu_time
    track_median_latency = tracks.median_latency


class GpuTrain(common.OnGpu):
    """A training step of two layers and the head."""

    case, params = staticmethod(named), (("mamba3_train 2x2048 SISO layers=2",),)


class Cpu(common.OnCpu):
    """A tiny model on the portable path."""

    case, params = staticmethod(named), (_ON_CPU,)


class Simulated(suite.Tracks):
    """A tiny model's kernels in the simulators."""

    case, params = staticmethod(named), (("mamba3_decode 1x4 SISO tiny fp32",),)
    venue = measuring.SIMULATORS

    track_within_tolerance = tracks.within_tolerance
    track_relative_error = common.OnGpu.track_relative_error


class Sm90(suite.SpillTracks):
    """A tiny model's kernels as compiled for an H100, which needs no GPU."""

    case, params = staticmethod(named), (("mamba3_decode 1x4 SISO tiny bf16",),)
