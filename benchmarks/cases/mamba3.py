"""The Mamba-3 mixer: its cases.

A case is named by its mode, batch x length, and its kind. Every parameter is randomised.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases.mamba3_layer import KINDS, LAYER, LayerCase
from benchmarks.cases.mamba3_training import Training
from benchmarks.harness import peers
from benchmarks.harness.case import (
    FLOOR,
    Binder,
    Calls,
    Case,
    Inputs,
    Unsupported,
    choose,
    find_op,
)
from benchmarks.harness.errors import Errors, Truth
from benchmarks.simulators import nki_standin

OPS = ("prefill", "compiled_prefill", "decode", "decode_slots", "train")
_PROMPT = 64

LENGTHS = (64, 256, 512, 1024, 4096)
PREFILLS = tuple(f"{op} 1x{n} {kind}" for op in OPS[:2] for kind in KINDS for n in LENGTHS)
DECODES = tuple(f"decode {size} {kind}" for size in ("1x32", "64x4") for kind in KINDS)
SERVING = ("decode 8x4 SISO", "decode 32x4 SISO", *(f"decode_slots 32x4 {k}" for k in KINDS))
HOST_BOUND = tuple(f"decode {batch}x4 SISO narrow" for batch in (1, 5, 16, 64))
"""The GPU has so little to do that their wall time is the host's."""
TRAINING = tuple(f"train {size} {kind}" for size in ("4x2048", "16x2048") for kind in KINDS)
TRAINING_GRID = tuple(
    f"train {batch}x{length} {kind}{width}"
    for width in ("", " wide")
    for batch in (4, 16)
    for length in (2048, 8192)
    for kind in KINDS
)
FP32 = tuple(f"prefill 1x256 {kind} fp32" for kind in KINDS)
CPU_PREFILLS = tuple(f"prefill 1x64 {kind} fp32" for kind in KINDS)
CPU_DECODES = tuple(f"decode 1x32 {kind} fp32" for kind in KINDS)
NEURON_PREFILLS = tuple(
    f"{op} 1x{n} {kind}" for n in LENGTHS[:4] for op, kind in ((OPS[1], "SISO"), (OPS[0], "MIMO"))
)
SIMULATED = (
    *(
        f"{case} {kind} narrow {dtype}"
        for case in ("prefill 1x80", "decode 1x2")
        for kind, dtype in (("SISO", "fp32"), ("MIMO", "bf16"))
    ),
    "decode_slots 5x1 SISO narrow bf16",
    "train 1x6 SISO narrow continued fp32",
    "train 1x12 MIMO narrow bf16",
    "train 1x12 SISO small bf16",
)
COMPILED_CASES = (
    *FP32,
    *(f"{case} {kind}" for case in ("prefill 1x64", "decode 1x1") for kind in KINDS),
    "decode_slots 32x1 MIMO",
    "prefill_slots 2x64 SISO",
    "train 1x64 SISO continued",
    "train 1x64 MIMO",
    "train 1x64 SISO narrow continued",
)
STAND_INS = tuple(f"nki_stand_in 1x128 {kind} fp32" for kind in KINDS)


class Prefill(LayerCase):
    @property
    def bytes_moved(self) -> int:
        return self.weight_bytes + 2048 * self.size[0] * self.size[1] * self.dtype.itemsize

    @property
    def rates(self) -> dict[str, float]:
        return {"Mtokens/s": self.size[0] * self.size[1] / 1e6}

    def inputs(self, device: torch.device) -> Inputs:
        return self.tokens(device, self.size[1]), self.layer(device)

    def truth(self, inputs: Inputs) -> Truth:
        return self.exact(inputs[1], inputs[0])

    def ours(self, inputs: Inputs) -> Calls:
        u, mixer = inputs
        backend = "neuron" if u.device.type == "neuron" else "inductor"
        call = _output if self.op == "prefill" else peers.compiled(_output, (u, self.key), backend)
        return Calls(lambda: call(mixer, u))

    def peers(self) -> dict[str, Binder]:
        return {"mamba-ssm": self._upstream}

    def _upstream(self, inputs: Inputs) -> Calls:
        u, layer = inputs[0], self.upstream_layer(*inputs)
        return Calls(lambda: layer(u))

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: _projections}


class PrefillSlots(Prefill):
    """Into every other slot of a pool."""

    def ours(self, inputs: Inputs) -> Calls:
        (u, mixer), batch = inputs, self.size[0]
        if "slots" not in inspect.signature(mixer.forward).parameters:
            raise Unsupported("this commit's prefill takes no slots")
        pool, slots = mixer.empty_cache(2 * batch), 2 * torch.arange(batch, device=u.device)
        return Calls(lambda: mixer(u, pool, slots=slots)[0])


class Decode(LayerCase):
    """The times are those of one step. The error is that of all steps after the prompt."""

    @property
    def bytes_moved(self) -> int:
        return self.weight_bytes + 2 * self.size[0] * 2 * self.width * LAYER["d_state"] * 4

    def inputs(self, device: torch.device) -> Inputs:
        return self.tokens(device, _PROMPT + self.size[1]), self.layer(device)

    def truth(self, inputs: Inputs) -> Truth:
        return self.exact(inputs[1], inputs[0])

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        decoded, prefilled = (each.cpu().double() for each in result)
        drift = ((decoded - prefilled).norm() / prefilled.norm()).item()
        return super().metrics(result, errors) | {"drift": drift}

    def ours(self, inputs: Inputs) -> Calls:
        u, mixer = inputs
        tokens = [token.contiguous() for token in u[:, _PROMPT:].split(1, 1)]

        def decoded_and_prefilled() -> tuple[Tensor, Tensor]:
            cache, outputs = mixer(u[:, :_PROMPT])[1], []
            for token in tokens:
                # On Neuron, the cache is a new one.
                y, cache = mixer.step(token, cache)
                outputs.append(y)
            return torch.cat(outputs, 1), mixer(u)[0][:, _PROMPT:]

        cache, endless = mixer(u[:, :_PROMPT])[1], itertools.cycle(tokens)
        return Calls(lambda: mixer.step(next(endless), cache), verified=decoded_and_prefilled)


class DecodeSlots(Decode):
    """A random half of a pool's slots. `eager` gathers and scatters them around a plain step."""

    def inputs(self, device: torch.device) -> Inputs:
        if "slots" not in inspect.signature(find_op(self.family, "Mamba3Mixer").step).parameters:
            raise Unsupported("this commit's step takes no slots")
        return super().inputs(device)

    def ours(self, inputs: Inputs) -> Calls:
        step = inputs[1].step
        return self._bind(inputs, lambda token, pool, slots: step(token, pool, slots=slots)[0])

    def eager(self, inputs: Inputs) -> Calls:
        def step(token: Tensor, pool: Any, slots: Tensor) -> Tensor:
            y, cache = inputs[1].step(token, type(pool)(*(t.index_select(0, slots) for t in pool)))
            for pooled, new in zip(pool, cache, strict=True):
                pooled.index_copy_(0, slots, new)
            return y

        return self._bind(inputs, step)

    def yardsticks(self) -> dict[str, Binder]:
        return super().yardsticks() | {"plain batch": super().ours}

    def _bind(self, inputs: Inputs, step: Callable[[Tensor, Any, Tensor], Tensor]) -> Calls:
        (u, mixer), batch = inputs, self.size[0]
        tokens = [token.contiguous() for token in u[:, _PROMPT:].split(1, 1)]
        order = torch.randperm(2 * batch, generator=torch.Generator().manual_seed(0))
        slots, pool = order[:batch].to(u.device), mixer.empty_cache(2 * batch)

        def decoded_and_prefilled() -> tuple[Tensor, Tensor]:
            own = mixer(u[:, :_PROMPT], mixer.empty_cache(2 * batch), slots=slots)[1]
            outputs = [step(token, own, slots) for token in tokens]
            return torch.cat(outputs, 1), mixer(u)[0][:, _PROMPT:]

        endless = itertools.cycle(tokens)
        return Calls(lambda: step(next(endless), pool, slots), verified=decoded_and_prefilled)


class StandIn(Prefill):
    """The NKI kernel's source under a NumPy stand-in. It says nothing of hardware."""

    def inputs(self, device: torch.device) -> Inputs:
        return self.tokens(device, self.size[1]), self.layer(device, "NeuronMamba3Mixer")

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        counts = {"matmuls": result[1]["nc_matmul"], "DMAs": result[1]["dma_copy"]}
        return super().metrics(result, errors) | counts

    def ours(self, inputs: Inputs) -> Calls:
        def output_and_counts() -> tuple[Tensor, Any]:
            with nki_standin.as_neuron() as counts:
                return _output(inputs[1], inputs[0]), counts

        return Calls(output_and_counts)

    def yardsticks(self) -> dict[str, Binder]:
        return {}


def _output(mixer: nn.Module, u: Tensor) -> Tensor:
    return mixer(u)[0]


def _projections(inputs: Inputs) -> Calls:
    u, mixer = inputs
    inner = u.new_empty(*u.shape[:2], mixer.out_proj.in_features).normal_()
    return Calls(lambda: (mixer.in_proj(u), mixer.out_proj(inner)))


def named(name: str) -> Case:
    kinds = {
        "decode": Decode,
        "decode_slots": DecodeSlots,
        "nki_stand_in": StandIn,
        "prefill_slots": PrefillSlots,
        "train": Training,
    }
    return kinds.get(name.split()[0], Prefill)(name)


def compare_cases(full: bool, on_gpu: bool, *filters: Any) -> Sequence[Case]:
    eager = PREFILLS if full else PREFILLS[: len(PREFILLS) // 2]
    decodes = DECODES + SERVING + HOST_BOUND
    training = TRAINING_GRID if full else TRAINING
    names = eager + FP32 + decodes + training if on_gpu else CPU_PREFILLS + CPU_DECODES
    return choose(map(named, names), *filters)


def neuron_cases(full: bool, *filters: Any) -> Sequence[Case]:
    return choose(map(named, NEURON_PREFILLS[: None if full else 2] + DECODES[:2]), *filters)
