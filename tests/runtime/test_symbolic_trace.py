import pytest
import torch

from fastkern.runtime import registry

# These look at their tensors in Python before they call an op, or unpack its results.
UNTRACEABLE = (
    "add_bias_ncdhw",
    "sketch_rank",
    "estimate_prune_counts",
    "prune_visual_tokens",
    "rater_attention",
    "pack_varlen_batch",
    "causal_conv3d_ndhwc",
    "conv_input_ndhwc",
    "QuantizedLinear",
    "QuantizedExperts",
    "Mamba3Mixer",
)
TRACEABLE = [entry for entry in registry.entries() if entry.name.split(".")[1] not in UNTRACEABLE]


@pytest.mark.parametrize("entry", TRACEABLE, ids=lambda entry: entry.name)
def test_a_symbolic_trace_records_the_op_and_gives_its_result(entry):
    arguments = entry.arguments(registry.TensorFactory(entry.dtypes[0], "cpu"))

    def layer(proxies):
        numbered = enumerate(arguments)
        return entry.function(*(proxies[i] if torch.is_tensor(v) else v for i, v in numbered))

    traced = torch.fx.symbolic_trace(layer)
    op = getattr(torch.ops.fastkern, f"{entry.name.split('.')[1]}_functional").default
    assert [node.target for node in traced.graph.nodes].count(op) == 1
    assert torch.equal(traced(arguments).float(), entry.function(*arguments).float())
