"""Every use of PyTorch's private names.

Each has a public or cautious stand-in, which takes over under a PyTorch that lacks the name. Calls
then go through the dispatcher and the Python launcher: slower, but checked in the same way.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.utils import _pytree

_T = TypeVar("_T")

missing: list[str] = []
"""The private names that this PyTorch lacks. A build without CUDA lacks those for CUDA."""


def _private(name: str, stand_in: _T) -> _T:
    try:
        found: _T = operator.attrgetter(name)(torch)
    except AttributeError:
        missing.append(f"torch.{name}")
        return stand_in
    return found


def _assume_so(*_: object) -> bool:
    return True


def _current_stream(device_index: int) -> int:
    return int(torch.cuda.current_stream(device_index).cuda_stream)


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


is_any_autocast_enabled: Callable[[], bool] = _private("_C._is_any_autocast_enabled", _assume_so)
set_grad_enabled: Callable[[bool], object] = _private(
    "_C._set_grad_enabled", torch.set_grad_enabled
)
increment_version: Callable[[Sequence[Tensor]], None] = _private(
    "_C._increment_version", torch.autograd.graph.increment_version
)
current_device = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private("_C._cuda_getCurrentRawStream", _current_stream)
empty_on_current_device = _private("_C._dynamo.guards._empty_strided_cuda", _empty_strided)

are_transforms_active = _private("_C._are_functorch_transforms_active", _assume_so)

_OBSERVERS: list[Callable[[], object]] = [
    _private("_C._is_torch_function_mode_enabled", _assume_so),
    _private("_C._len_torch_dispatch_stack", _assume_so),
    _private("_C._get_tracing_state", _assume_so),
    are_transforms_active,
]
_is_zero_tensor = _private("Tensor._is_zerotensor", _assume_so)
_is_functional_tensor = _private("_is_functional_tensor", _assume_so)
_private("autograd.forward_ad._current_level", None)


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation is active."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_observed() -> bool:
    """Whether a mode, tracer or transform expects to see every op."""
    return any(observer() for observer in _OBSERVERS) or may_have_tangents()


def is_wrapped(tensor: Tensor) -> bool:
    """Whether the tensor's value is not, or not only, in its memory."""
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return is_lazy or _is_zero_tensor(tensor) or _is_functional_tensor(tensor)


def mark_static_address(tensor: Tensor) -> None:
    """Lets a compiled CUDA graph update the tensor in place. Without this it makes no graph."""
    if not torch.compiler.is_compiling():
        # Asking for it imports the compiler, which `import fastkern` must not.
        from torch import _dynamo

        _dynamo.mark_static_address(tensor)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which serves only functorch's transforms."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def launcher_settings() -> tuple[object, ...]:
    """What `configure` in `launcher.cpp` takes from PyTorch. Raises if any of it is unknown."""
    from torch.utils._mode_utils import no_dispatch

    if unknown := [name for name in missing if torch.version.cuda or "cuda" not in name]:
        raise RuntimeError(f"PyTorch {torch.__version__} lacks {', '.join(unknown)}")
    with no_dispatch(), torch._C.DisableTorchFunction():
        sample = torch.empty(0)
    exchange = Tensor.__dlpack_c_exchange_api__
    return sample, sample._cdata, (Tensor, nn.Parameter), exchange, vars(forward_ad), current_device


def allocators(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    """The quickest allocator, which is right only while `device` is current, and one for always."""
    return (
        functools.partial(empty_on_current_device, shape, strides, dtype),
        functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device),
    )


# Through `module.name`, each look-up in these three would cost half a microsecond.
def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def modules_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    """Whether it has forward or backward hooks of its own, or a replaced `forward`."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_registered_hooks(module: nn.Module) -> bool:
    """Whether it has forward or backward hooks of its own, whatever its `forward` is."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether forward hooks are registered for all modules."""
    every = nn.modules.module
    return bool(every._global_forward_hooks or every._global_forward_pre_hooks)


without_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass


def never_compiled(function: _T) -> _T:
    """As `torch.compiler.disable`, but it imports the compiler only when `function` is called."""
    disable: Callable[[_T], _T] = _private("_disable_dynamo", lambda each: each)
    return disable(function)


def has_storage(tensor: Tensor) -> bool:
    """A sparse tensor has none, and neither has one that `vmap` or `grad` wraps."""
    return bool(torch._C._has_storage(tensor))


def version_of(tensor: Tensor) -> int:
    """Grows with each write to the tensor or its views."""
    return tensor._version


def map_instances(kind: type[_T], function: Callable[[_T], Any], nested: Any) -> Any:
    """Applies `function` to each instance of `kind` in nested tuples, lists and dicts."""
    if isinstance(nested, torch.Size):
        return nested
    return _pytree.tree_map_only(kind, function, nested)


def read_only_in_graph(tensor: Tensor, name: str) -> Tensor:
    """Makes compiling fail if the graph being traced writes to the tensor or a view of it.

    If one of those would outlive a graph that may break, the function runs uncompiled.
    """
    from torch._dynamo.comptime import comptime

    comptime(_check_when_traced)
    return tensor


def read_only_in_export(tensor: Tensor, name: str) -> Tensor:
    """The same where no Dynamo traces, as under `torch.export`."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    version, mode = tensor._version, get_proxy_mode()

    def check(body: list[str]) -> list[str]:
        if tensor._version > version:
            raise RuntimeError(f"{name} cannot be written inside compiled code")
        return body

    if mode is not None:
        mode.tracer.graph.on_generate_code(lambda old: (lambda b: check(old(b))) if old else check)
    return tensor


def _check_when_traced(context: Any) -> None:
    from torch._dynamo.exc import SkipFrame

    tensor = context.get_local("tensor").as_proxy().node.meta["example_value"]
    name, version = context.get_local("name").as_python_constant(), tensor._version

    def is_alias(value: Any) -> bool:
        has_memory = isinstance(value, Tensor) and has_storage(value)
        return has_memory and bool(torch._C._is_alias_of(value, tensor))  # type: ignore[attr-defined]

    def check(module: fx.GraphModule) -> None:
        # `data` shares the memory, but counts its writes apart.
        aliases = filter(is_alias, (tensor, *map(traced_value, module.graph.nodes)))
        if any(value._version > version for value in aliases):
            raise RuntimeError(f"{name} cannot be written inside compiled code")
        outputs = map(traced_value, module.graph.output_node().all_input_nodes)
        if any(map(is_alias, outputs)) and not is_one_graph:
            raise SkipFrame(f"{name} must not leave a compiled graph as a copy")

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    is_one_graph = tracer.output.root_tx.one_graph
    tracer.output.add_graph_finalizer(check)


def rewritten_in_graph(
    result: Tensor, mark: str, rewrite: Callable[[fx.Graph, dict[fx.Node, str]], None]
) -> Tensor:
    """Marks the node that made `result`. Once Dynamo has traced the graph, `rewrite` edits it."""
    from torch._dynamo.comptime import comptime

    comptime(_mark_when_traced)
    return result


def _mark_when_traced(context: Any) -> None:
    node = context.get_local("result").as_proxy().node
    mark, rewrite = (context.get_local(name).as_python_constant() for name in ("mark", "rewrite"))
    node.meta["fastkern_mark"] = rewrite, mark

    def finish(module: fx.GraphModule) -> None:
        if "fastkern_mark" not in node.meta or node.graph is not module.graph:
            return
        nodes = (n for n in module.graph.nodes if n.meta.get("fastkern_mark", [None])[0] is rewrite)
        rewrite(module.graph, {each: each.meta.pop("fastkern_mark")[1] for each in nodes})
        module.recompile()

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tracer.output.add_graph_finalizer(finish)


def traced_value(node: fx.Node) -> Any:
    """The fake result of a node in Dynamo's graph."""
    return node.meta.get("example_value")


def written_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes of Dynamo's graph to whose memory it may write at some point."""
    values = {node: traced_value(node) for node in graph.nodes}
    memory = {
        node: value.untyped_storage()._cdata
        for node, value in values.items()
        if isinstance(value, Tensor) and has_storage(value)
    }
    written = {memory[n] for n in memory if values[n].is_inference() or values[n]._version}
    for node in filter(_may_write_uncounted, graph.nodes):
        written.update(memory[each] for each in node.all_input_nodes if each in memory)
    return {node for node in values if node not in memory or memory[node] in written}


def _may_write_uncounted(node: fx.Node) -> bool:
    """Custom operators and Triton kernels need not count their writes."""
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable for schema in node.target._schemas.values())
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` returned this function."""
    return hasattr(function, "_torchdynamo_orig_callable")


def without_compile_wrappers(name: str) -> str:
    """A module's or tensor's name as it is without `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


class CopiedAsParameter(Tensor):
    """A base for tensors of which `nn.Parameter` should make a plain copy.

    It would keep their class, and only set this mark.
    """

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        torch.utils.swap_tensors(self, nn.Parameter(self.detach().clone(), self.requires_grad))
