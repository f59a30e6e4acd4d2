"""The grouped product against float64, on every back end."""

import pytest
import torch

from benchmarks.cases import codec_truth
from fastkern.codec.experts import planning
from fastkern.codec.experts.ops import GROUPED_LINEAR
from fastkern.codec.experts.stacking import stack
from tests.backends import BACKENDS, ops_interpreted
from tests.codec.support import assert_close, packed
from tests.machine_code import GPUS, check_plan, every_gpu, planned

every_backend = pytest.mark.parametrize("backend", BACKENDS)
slow = pytest.mark.slow


class Problem:
    def __init__(self, count, rows, columns, stages=4, backend="portable", on_grid=False):
        self.device, self.backend, self.rows = "cuda" if backend == "cuda" else "cpu", backend, rows
        self.generator = torch.Generator().manual_seed(0)
        weights = [packed(rows, columns, stages, self.device, seed) for seed in range(count)]
        shared = {"codebooks": weights[0].codebooks, "signs": weights[0].signs}
        if on_grid:
            shared["codebooks"] = codec_truth.on_grid(weights[0])[0]
        self.weights = [weight._replace(**shared) for weight in weights]

    @property
    def stacked(self):
        shape = len(self.weights), self.rows, len(self.weights[0].signs)
        return stack("weights", self.weights, shape)

    def normal(self, *shape, dtype=torch.float16):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def index(self, pairs):
        return torch.randint(len(self.weights), (pairs,), generator=self.generator).to(self.device)

    def exact(self, x, bias, index, transposed=False):
        """The result, and each value's typical size."""
        dense = torch.stack([codec_truth.weight(*weight) for weight in self.weights])
        dense = dense.mT if transposed else dense
        tokens = x.double().repeat_interleave(len(index) // len(x), 0)
        result, sizes = (tokens.new_zeros(len(index), dense.shape[1]) for _ in range(2))
        for expert, weight in enumerate(dense):
            own = index == expert
            result[own], sizes[own] = codec_truth.product(
                tokens[own], weight, None if bias is None else bias[expert]
            )
        return result, sizes

    def check(self, x, bias, index, transposed=False, out=None):
        inputs = x, bias, index, *self.stacked, self.rows, len(index) // len(x), transposed
        with ops_interpreted(self.backend == "interpreter"):
            found = GROUPED_LINEAR.eager(out, *inputs)
        exact, sizes = self.exact(x, bias, index, transposed)
        # Restored weights are rounded to the input's dtype.
        is_dense = transposed or len(index) > planning.MAX_PAIRS_PER_EXPERT * len(self.weights)
        noise = 2 * torch.finfo(x.dtype).eps if is_dense else codec_truth.PRODUCT_NOISE
        assert_close(found, exact, x.dtype, noise, sizes)


@every_backend
@pytest.mark.parametrize(
    ("count", "rows", "columns", "stages", "tokens", "repeats", "dtype"),
    [
        (5, 70, 768, 4, 3, 2, torch.bfloat16),
        (3, 40, 77, 3, 40, 2, torch.float16),
        (2, 130, 77, 2, 150, 2, torch.bfloat16),
        pytest.param(3, 20, 2560, 2, 1, 2, torch.float16, marks=slow),
        pytest.param(2, 33, 2880, 4, 9, 2, torch.float16, marks=slow),
        pytest.param(2, 1, 1, 3, 1, 1, torch.float16, marks=slow),
        pytest.param(131, 8, 32, 4, 20, 3, torch.bfloat16, marks=slow),
    ],
)
@pytest.mark.parametrize("on_grid", [True, False])
def test_shapes(backend, count, rows, columns, stages, tokens, repeats, dtype, on_grid):
    problem = Problem(count, rows, columns, stages, backend, on_grid)
    x, bias = problem.normal(tokens, columns, dtype=dtype), problem.normal(count, rows, dtype=dtype)
    problem.check(x, bias, problem.index(tokens * repeats))


@every_backend
@pytest.mark.parametrize("pairs", [17, 80, 400], ids=["decoding", "prefill", "dense"])
@pytest.mark.parametrize("routing", ["one expert", "some unknown", "all unknown"])
def test_uneven_routing(backend, pairs, routing):
    problem = Problem(3, 40, 77, 3, backend)
    index, unknown = problem.index(pairs), torch.tensor([-1, 3, 2**32, 2**32 + 1, -(2**63)])
    if routing == "one expert":
        index.fill_(1)
    else:
        chosen = index[:: 2 if routing == "some unknown" else 1]
        chosen.copy_(unknown.repeat(pairs)[: len(chosen)])
    out = problem.normal(pairs, 40).fill_(torch.nan)
    problem.check(problem.normal(pairs, 77), problem.normal(3, 40), index, out=out)


@every_backend
@pytest.mark.parametrize("dtype", [torch.int64, pytest.param(torch.int32, marks=slow)])
def test_a_few_pairs_are_not_sorted(backend, dtype):
    problem = Problem(48, 40, 77, 3, backend)
    beyond = 2**32 + 1 if dtype == torch.int64 else -(2**31)
    index = torch.tensor([47, -1, 5, 48, beyond, 5], dtype=dtype, device=problem.device)
    x, bias, out = problem.normal(3, 77), problem.normal(48, 40), problem.normal(6, 40)
    problem.check(x, bias, index.repeat_interleave(2)[::2], out=out.fill_(torch.nan))
    first = planned(GROUPED_LINEAR, GPUS[90], *unread_inputs(48, 64, 64, 6))[0]
    assert first.kernel.stem != "sort_pairs"


@slow
@every_backend
@pytest.mark.parametrize("tokens", [3, 200])
def test_strides(backend, tokens):
    problem = Problem(3, 40, 64, 2, backend)
    x, bias, out = (problem.normal(*s).T for s in [(64, tokens), (40, 3), (40, 2 * tokens)])
    problem.check(x, bias, problem.index(4 * tokens).int()[::2], out=out)


@every_backend
@pytest.mark.parametrize("transposed", [False, True])
def test_only_a_few_experts_are_dense_at_once(backend, transposed, monkeypatch):
    monkeypatch.setattr(planning, "RESTORED_WEIGHTS", 2 * 64 * 77)
    problem = Problem(3, 40, 77, 3, backend)
    columns, rows = (40, 77) if transposed else (77, 40)
    x, bias = problem.normal(201, columns), problem.normal(3, rows)
    problem.check(x, bias, problem.index(402), transposed)


@every_backend
def test_gradients_to_the_second_order(backend):
    problem = Problem(3, 40, 77, 3, backend)
    index = problem.index(10).index_fill(0, torch.tensor(4, device=problem.device), 3)
    x, bias = problem.normal(5, 77).mul(0.01), problem.normal(3, 40).mul(0.01)

    def gradients(product, x, bias):
        leaves = x.requires_grad_(), bias.requires_grad_()
        first = torch.autograd.grad(product(*leaves).square().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(first[0].sum(), leaves)

    def exact(x, bias):
        dense = torch.stack([codec_truth.weight(*weight) for weight in problem.weights])
        sums = (dense[index % 3] @ x.repeat_interleave(2, 0)[..., None])[..., 0] + bias[index % 3]
        return sums * (index < 3)[:, None]

    wanted = gradients(exact, x.double(), bias.double())
    with ops_interpreted(backend == "interpreter"):
        rest = index, *problem.stacked, 40, 2, False
        found = gradients(lambda *leaves: GROUPED_LINEAR(*leaves, *rest), x, bias)
    for ours, truth in zip(found, wanted, strict=True):
        assert (ours - truth).norm() < 2e-3 * truth.norm()


def test_opcheck():
    problem = Problem(3, 40, 77)
    x, bias = (problem.normal(*shape).requires_grad_() for shape in [(5, 77), (3, 40)])
    inputs = x, bias, problem.index(10), *problem.stacked, 40, 2, False
    torch.library.opcheck(torch.ops.fastkern.grouped_linear_functional.default, inputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 76)}, ValueError, r"x must have shape \(..., 77\)"),
        ({"x": torch.zeros(2, 1, 77)}, ValueError, r"x must have shape \(tokens, 77\)"),
        ({"index": torch.zeros(4)}, TypeError, "index must have dtype"),
        ({"index": torch.zeros(5).long()}, ValueError, r"index must have shape \(4,\)"),
        ({"bias": torch.zeros(2, 40)}, ValueError, r"bias must have shape \(3, 40\)"),
        ({"rows": 65}, ValueError, "whole experts of 65 rows, got 192"),
        ({"rows": 0}, ValueError, "whole experts of 0 rows"),
        ({"repeats": 0}, ValueError, "2 tokens with 0 each"),
        ({"repeats": 2**30}, ValueError, "at most 1073741824"),
    ],
)
def test_bad_input(change, error, message):
    good = {"x": torch.zeros(2, 77), "bias": None, "index": torch.zeros(4).long()}
    good |= Problem(3, 40, 77).stacked._asdict() | {"rows": 40, "repeats": 2, "transposed": False}
    with pytest.raises(error, match=message):
        GROUPED_LINEAR(*(good | change).values())


def unread_inputs(count, rows, columns, pairs, transposed=False):
    with torch.device("meta"):
        weights = count * rows * columns
        return (
            torch.empty(pairs, rows if transposed else columns, dtype=torch.bfloat16),
            None,
            torch.empty(pairs, dtype=torch.int64),
            torch.empty(4, 256, 8, dtype=torch.float16),
            torch.empty(4, weights // 8, dtype=torch.uint8),
            torch.empty(weights // 2048, 1, dtype=torch.float16),
            torch.empty(count * rows),
            torch.empty(columns, dtype=torch.int8),
            rows,
            1,
            transposed,
        )


@pytest.mark.parametrize("arch", GPUS)
def test_plans_fit_the_shared_memory_of_every_gpu(arch):
    launches = planned(GROUPED_LINEAR, GPUS[arch], *unread_inputs(4096, 64, 2048, 8))
    assert max(launch.shared_bytes for launch in launches) <= GPUS[arch].shared_bytes


@slow
@every_gpu
@pytest.mark.parametrize(("pairs", "transposed"), [(8, False), (2**16, False), (8, True)])
def test_the_kernels_compile_and_fit(gpu, pairs, transposed):
    check_plan(GROUPED_LINEAR, gpu, *unread_inputs(16, 1536, 2048, pairs, transposed))


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [1, 8, 512, 4096])
@pytest.mark.parametrize(("rows", "columns"), [(1536, 2048), (2048, 768)])
def test_a_real_layer(tokens, rows, columns):
    problem = Problem(128, rows, columns, 4, "cuda", on_grid=True)
    problem.check(
        problem.normal(tokens, columns, dtype=torch.bfloat16), None, problem.index(8 * tokens)
    )
