"""What a family declares about one measurement. asv and `compare` both read it."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from benchmarks.harness.errors import Errors, Truth
from benchmarks.harness.timers import Call, copies_to_stay_cold

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
OURS, EAGER, COMPILED, FLOOR = "fastkern", "eager", "torch.compile", "floor"
STOCK = "stock"
"""A yardstick that users could run instead, though it computes something else."""

Inputs = tuple[Any, ...]
"""An op's tensors and scalars."""


class Calls(NamedTuple):
    """One implementation, bound to its inputs. Each call returns the result."""

    allocating: Call
    with_out: Call | None = None
    waits: bool = False
    """Whether it waits for the GPU, so that no CUDA graph can hold it."""
    verified: Call | None = None
    """What to check instead, if the timed call depends on those before it."""
    in_a_row: int = 1
    """The calls in a sample of wall time, if they are so slow that one would otherwise do."""

    def each(self) -> list[Call]:
        if self.verified:
            return [self.verified]
        return [self.allocating, self.with_out] if self.with_out else [self.allocating]


Binder = Callable[[Inputs], Calls]
"""Raises ImportError for a peer that is not installed, and `Unsupported` if it lacks the case."""


class Unsupported(Exception):
    """This implementation does not offer this case."""


def find_op(family: str, name: str) -> Any:
    """Looks an op up in the installed fastkern, which may be older than this suite.

    `family` may hold dots, as `integrations.diffusers` does.
    """
    module = f"fastkern.{family}"
    packages = itertools.accumulate(module.split("."), "{}.{}".format)
    has_module = all(map(importlib.util.find_spec, packages))
    if not has_module or not hasattr(importlib.import_module(module), name):
        raise Unsupported(f"this commit has no {module}.{name}")
    return getattr(importlib.import_module(module), name)


class Case(ABC):
    """Made from its asv parameters, which key stored results and so must never change.

    Their words are the op, then in any order a size such as `4x2048`, a dtype and a variant.
    """

    family: ClassVar[str]
    default_dtype: ClassVar[torch.dtype] = torch.float32
    libraries: ClassVar[tuple[str, ...]] = ()
    """Optional packages without which the case is n/a."""
    is_cold = False
    """Whether users meet the inputs outside L2, as they do weights."""
    has_latency = False
    """Whether users wait for each call, as a decoding loop does."""
    is_for_ampere = False
    """Whether the simulators plan it for an A100, to reach kernels that an H100 does not take."""

    def __init__(self, *key: str) -> None:
        self.key = key
        self.op, *words = " ".join(key).split()
        size = next(word for word in words if re.fullmatch(r"\d+(x\d+)*", word))
        self.size = tuple(map(int, size.split("x")))
        self.dtype = next((DTYPES[word] for word in words if word in DTYPES), self.default_dtype)
        self.variant = " ".join(word for word in words if word != size and word not in DTYPES)

    @property
    def runs_on(self) -> str:
        """The family whose kernels it measures."""
        return self.family

    @property
    def missing_libraries(self) -> list[str]:
        return [name for name in self.libraries if not importlib.util.find_spec(name)]

    def normal(self, device: torch.device, *shape: int, seed: int = 1) -> torch.Tensor:
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=device, dtype=self.dtype)

    @property
    @abstractmethod
    def bytes_moved(self) -> int:
        """Each input read once and the output written once."""

    @property
    def flops(self) -> int | None:
        """For cases that arithmetic bounds."""
        return None

    @property
    def rates(self) -> dict[str, float]:
        """Each throughput to show, with one call's amount in its unit."""
        return {"TFLOP/s": self.flops / 1e12} if self.flops else {"GB/s": self.bytes_moved / 1e9}

    def cold_copies(self, inputs: Inputs, device: torch.device) -> list[Inputs]:
        size = sum(value.nbytes for value in inputs if torch.is_tensor(value))
        return [self.inputs(device) for _ in range(copies_to_stay_cold(size))]

    def comparable(self, result: Any) -> Any:
        """A call's result as the tensor that `truth` describes."""
        return result

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        """Figures of a result besides its errors, by name. Lower is better."""
        return {}

    @abstractmethod
    def inputs(self, device: torch.device) -> Inputs:
        """Seeded: the same on every call."""

    def inputs_to_plan(self) -> Inputs:
        """Inputs off the GPU, whose values are never read."""
        return self.inputs(torch.device("cpu"))

    @abstractmethod
    def truth(self, inputs: Inputs) -> Truth: ...

    @property
    def tolerance(self) -> str:
        """What `tolerance_used` is a share of, in words."""
        return "1 ULP"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        """fastkern's error as a share of what it may be: by default, of one ULP."""
        return errors.max_ulp

    def accepts(self, errors: Errors, inputs: Inputs, truth: Truth) -> bool:
        return self.tolerance_used(errors, inputs, truth) <= 1

    def accepts_peer(self, errors: Errors, truth: Truth) -> bool:
        """Peers may round twice or lose the tails, but must compute the same op."""
        # The lower limit admits the hardware's tanh in fp32; the upper one keeps fp8 honest.
        return errors.relative_l2 <= min(max(2 * torch.finfo(truth.dtype).eps, 1e-3), 0.05)

    @abstractmethod
    def ours(self, inputs: Inputs) -> Calls: ...

    def eager(self, inputs: Inputs) -> Calls:
        """The op as a PyTorch user would write it."""
        raise Unsupported

    def peers(self) -> dict[str, Binder]:
        """Other implementations of the op, besides `eager`."""
        return {}

    def yardsticks(self) -> dict[str, Binder]:
        """Timed but not verified. `FLOOR` is a plain torch kernel that moves the same bytes."""
        return {FLOOR: self.negation}

    def negation(self, inputs: Inputs) -> Calls:
        """The plainest kernel that moves as much: half of it read, and half written."""
        count, neg = self.bytes_moved // (2 * inputs[0].itemsize), torch.neg
        first, out = (inputs[0].new_empty(count).normal_() for _ in range(2))
        return Calls(lambda: neg(first), lambda: neg(first, out=out))


def choose(
    cases: Iterable[Case],
    dtypes: Sequence[str] | None,
    ops: Sequence[str] | None,
    *grid: Sequence[int] | None,
) -> list[Case]:
    """By `compare`'s filters. These cases form no grid, so any given axis selects none."""
    wanted = [DTYPES[name] for name in dtypes or DTYPES]
    return [c for c in cases if not any(grid) and c.op in (ops or [c.op]) and c.dtype in wanted]
