"""The faults that the drill plants, each in the source of a different op."""

from __future__ import annotations

import timeit
from pathlib import Path
from typing import NamedTuple

from history import verdict
from history.checkout import Refusal


class Fault(NamedTuple):
    name: str
    op: str
    verdict: str
    """How `make check` must name it."""
    file: str
    anchor: str
    addition: str
    """It goes before the anchor, or without one at the end."""
    needs_gpu: bool = False
    also_harms: tuple[str, ...] = ()

    def plant(self, root: Path) -> None:
        path = root / "src" / "fastkern" / self.file
        text = path.read_text()
        if not self.anchor:
            path.write_text(text + self.addition)
            return
        if (count := text.count(self.anchor)) != 1:
            raise Refusal(f"{self.name}: expected {self.anchor!r} once in {path}, found {count}")
        path.write_text(text.replace(self.anchor, self.addition + self.anchor))


def _idle_microsecond() -> str:
    """A statement that takes this host about that long."""
    statements = [f"for _ in range({turns}): pass" for turns in range(0, 240, 4)]
    return min(statements, key=lambda s: abs(min(timeit.repeat(s, number=500)) / 500 - 1e-6))


_DAWDLE = """\
  struct Dawdle {
    i64 start = clock64();
    __device__ ~Dawdle() {
      const i64 end = start + (clock64() - start) * 115 / 100;
      while (clock64() < end) {}
    }
  } dawdle;
"""
_TRAP = """\
#ifdef __CUDA_ARCH__
  __trap();
#else
  __builtin_trap();
#endif
"""


_THRICE = """
def _thrice(call):
    return lambda *args, **kwargs: [call(*args, **kwargs) for _ in range(3)][-1]
{0} = _thrice({0})
"""
_TIMED_ON_CPU = {
    "activation.silu_and_mul": "silu_and_mul",
    "codec.decode": "decode",
    "layout.ndhwc_to_ncdhw_bias": "ndhwc_to_ncdhw_bias",
    "mamba3.prefill": "Mamba3Mixer.forward",
    "pruning.sparse_vision_attn": "sparse_vision_attn",
}


def cpu_slowdowns() -> list[Fault]:
    """One for each family's `CpuLoop`."""
    return [
        Fault(
            f"{op} thrice as slow",
            op,
            "time of",
            f"{op.partition('.')[0]}/__init__.py",
            "",
            _THRICE.format(function),
        )
        for op, function in _TIMED_ON_CPU.items()
    ]


def every_fault() -> list[Fault]:
    return [
        Fault(
            "a kernel 15% slower",
            "pruning.sketch_rank",
            "GPU time",
            "pruning/kernels/rank.cu",
            "  double rows = a.rows;\n",
            _DAWDLE,
            needs_gpu=True,
            also_harms=("pruning.prune_visual_tokens",),
        ),
        Fault(
            "1 µs more on the host",
            "activation.silu_and_mul",
            "wall ratio",
            "activation/ops.py",
            "    return (_SILU.traced ",
            f"    {_idle_microsecond()}\n",
            needs_gpu=True,
        ),
        Fault(
            "an extra rounding",
            "activation.silu_and_mul_quant",
            verdict.WRONG,
            "activation/kernels/elementwise.py",
            "        y = to_fp8_bits(",
            "        y = y.to(gate.dtype).to(tl.float32)\n",
        ),
        Fault(
            "a wrong last element",
            "activation.gelu_quick",
            verdict.WRONG,
            "activation/kernels/elementwise.py",
            "    tl.store(out_ptr",
            "    if up is None:\n"
            "        y += ((index == vectors - 1)[:, None] & (lanes == VECTOR - 1)).to(y.dtype)\n",
        ),
        Fault(
            "NaN",
            "activation.gelu_tanh_and_mul",
            verdict.NAN,
            "activation/kernels/formulas.py",
            "    # (1 + tanh z) / 2",
            "    gate = tl.where(gate > 8, tl.sqrt(-gate), gate)\n",
        ),
        Fault(
            "a crash",
            "codec.decode",
            verdict.CRASHES,
            "codec/kernels/decode.cu",
            "  release_successor();\n",
            _TRAP,
        ),
        Fault(
            "a deleted op",
            "layout.time_unshuffle2",
            verdict.STOPPED,
            "layout/__init__.py",
            "\n__all__ = [",
            "del time_unshuffle2\n",
        ),
        Fault(
            "a new spill",
            "mamba3.decode",
            "spills",
            "mamba3/planning/step.py",
            "    return Launch(\n        _KERNELS",
            "    min_blocks_per_sm = 8\n",
            also_harms=("mamba3.decode_slots", "models.mamba3_decode"),
        ),
        Fault(
            "only a whole model slower",
            "models.wan21_decode",
            "wall",
            "integrations/diffusers/patch.py",
            "",
            _THRICE.format("_decode"),
            also_harms=("models.wan22_decode",),
        ),
    ]
