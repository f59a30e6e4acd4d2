import pytest
import torch

from fastkern._trials import trials

# These look at their tensors in Python before they call an op.
UNTRACEABLE = (
    "add_bias_ncdhw",
    "sketch_rank",
    "estimate_prune_counts",
    "prune_visual_tokens",
    "pack_varlen_batch",
    "QuantizedLinear",
    "Mamba3Mixer",
)
TRACEABLE = [trial for trial in trials() if trial.name.split(".")[1] not in UNTRACEABLE]


@pytest.mark.parametrize("trial", TRACEABLE, ids=lambda trial: trial.name)
def test_a_symbolic_trace_records_the_op_and_gives_its_result(trial):
    def layer(proxies):
        numbered = enumerate(trial.arguments)
        return trial.call(*(proxies[i] if torch.is_tensor(each) else each for i, each in numbered))

    traced = torch.fx.symbolic_trace(layer)
    op = getattr(torch.ops.fastkern, f"{trial.name.split('.')[1]}_functional").default
    assert [node.target for node in traced.graph.nodes].count(op) == 1
    assert torch.equal(traced(trial.arguments).float(), trial.call(*trial.arguments).float())
