"""Siblings are layers that take the same input. They share its rotation and each launch."""

from __future__ import annotations

import hashlib
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fastkern.codec import checks, planning, reference
from fastkern.codec.ops import GRID_LINEAR, max_tokens
from fastkern.runtime.checks import Output
from fastkern.runtime.op import Gradient, Op
from fastkern.runtime.torch_compat import traced_value, written_nodes

_OWN = {
    **dict.fromkeys(("codebooks", "indices", "scales", "row_scales"), "Tensor"),
    "bias": "Tensor?",
}


def _separately(x: Tensor, signs: Tensor, *layers: Any) -> list[tuple[Any, ...]]:
    """Each layer's inputs to `GRID_LINEAR`."""
    starts = range(0, len(layers), len(_OWN))
    return [(x, *layers[i : i + 4], signs, layers[i + 4]) for i in starts]


def _check(*inputs: Any) -> tuple[Output, ...]:
    calls = _separately(*inputs)
    outputs = tuple(checks.packed_linear(*call) for call in calls)
    kinds = [(len(codebooks), bias is not None) for _, codebooks, *_, bias in calls]
    if len(set(kinds)) > 1:
        raise ValueError(f"siblings must agree in their stages and in having a bias, got {kinds}")
    return outputs


def _reference(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(reference.packed_linear(*call) for call in _separately(*inputs))


class _SiblingLinear(Op):
    def execute(self, out: Tensor | None, *inputs: Any) -> Any:
        x, signs = inputs[:2]
        if math.prod(x.shape[:-1]) <= max_tokens(signs, True):
            return super().execute(out, *inputs)
        return tuple(GRID_LINEAR.execute(None, *call) for call in _separately(*inputs))


SIBLING_LINEAR = {
    count: _SiblingLinear(
        f"sibling_linear_{count}",
        {"x": "Tensor", "signs": "Tensor"}
        | {f"{name}_{i}": kind for i in range(count) for name, kind in _OWN.items()},
        _check,
        _reference,
        planning.sibling_linear,
        outputs=count,
        backward=Gradient.NONE,
    )
    for count in (2, 3)
}
"""By the number of layers."""


def kind_of(codebooks: Tensor, signs: Tensor) -> str:
    """Equal for weights on the grid that can share a launch. It reads the signs."""
    digest = hashlib.blake2b(bytes(signs.view(torch.uint8).tolist()), digest_size=16)
    return f"{len(codebooks)} {digest.hexdigest()}"


def merge_calls(graph: fx.Graph, kinds: dict[fx.Node, str]) -> None:
    """Replaces the siblings' calls of `GRID_LINEAR` with one call, where the first stood."""
    written, place = written_nodes(graph), {node: i for i, node in enumerate(graph.nodes)}
    groups: dict[Hashable, list[list[fx.Node]]] = defaultdict(list)
    for node in filter(kinds.__contains__, graph.nodes):
        (x, *_, bias), inputs = node.args, node.all_input_nodes
        if node.target is not torch.ops.fastkern.grid_linear_functional.default or any(
            each in written or traced_value(each).requires_grad for each in inputs
        ):
            continue
        # The annotations name the stream.
        found = groups[x, kinds[node], bias is None, repr(node.meta.get("custom"))]
        has_room = found and len(found[-1]) < max(SIBLING_LINEAR)
        if has_room and all(place[each] < place[found[-1][0]] for each in inputs):
            found[-1].append(node)
        else:
            found.append([node])
    for found in groups.values():
        for calls in found:
            if len(calls) > 1:
                _merge(graph, calls)


def _merge(graph: fx.Graph, calls: Sequence[fx.Node]) -> None:
    x, *_, signs, _ = calls[0].args
    layers = [each for call in calls for each in (*call.args[1:5], call.args[6])]
    target = getattr(torch.ops.fastkern, SIBLING_LINEAR[len(calls)].name).default
    with graph.inserting_before(calls[0]):
        merged = graph.call_function(target, (x, signs, *layers))
    merged.meta = calls[0].meta | {"example_value": tuple(map(traced_value, calls))}
    for position, call in enumerate(calls):
        call.target, call.args = operator.getitem, (merged, position)
