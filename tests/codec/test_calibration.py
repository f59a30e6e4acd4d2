import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastkern import codec
from fastkern.codec.calibration import blocks, moments, replay, tuning
from fastkern.codec.encoder import Encoder
from tests.codec.support import relative_error

WIDTH, VOCABULARY = 32, 200


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu_())


class Model(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.embedding.weight.data *= torch.logspace(0, -2, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.spare = nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids, attention_mask=None):
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = layer(x)
        return x


def tokens(batches=4):
    return list(torch.randint(1, VOCABULARY, (batches, 4, 32)))


def quantized(model, bits=2, **options):
    model = copy.deepcopy(model)
    codec.quantize_model(model, bits, **{"epochs": 0, "beam": 4} | options)
    return model


@torch.no_grad()
def error(model, dense):
    every = torch.arange(1, VOCABULARY, device=dense.embedding.weight.device)[None]
    return relative_error(model(every), dense(every))


def same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def test_each_step_of_calibration_cuts_the_error(device, monkeypatch):
    dense, batches = Model().to(device, torch.float16), tokens(8)
    plain = error(quantized(dense), dense)
    tuned = error(quantized(dense, calibration=batches, epochs=4), dense)
    residual = error(quantized(dense, calibration=batches), dense)
    monkeypatch.setattr(replay.Replay, "_find_residual_writers", lambda _: [])
    compensated = error(quantized(dense, calibration=batches), dense)
    monkeypatch.setattr(moments.Moments, "compensated_weight", lambda self: self.weight)
    feedback = error(quantized(dense, calibration=batches), dense)
    assert tuned < residual < compensated < feedback < 0.5 * plain


def test_the_hessian_is_the_sum_of_all_products():
    x, found = torch.randn(2, 2000, 500), moments.Moments("layer", torch.zeros(1, 500))
    for rows in (*x, x[0, :0]):
        found.add(rows, torch.zeros_like(rows))
    expected = x.flatten(0, 1).double().T @ x.flatten(0, 1).double()
    assert (found.hessian() - expected).fill_diagonal_(0).abs().max() < 0.01


@pytest.mark.parametrize("writes_residual", [False, True])
def test_one_wild_token_does_not_decide_the_compensation(writes_residual):
    weight, x = torch.randn(WIDTH, WIDTH), torch.randn(1000, WIDTH)
    errors, fitted = 0.1 * x, []
    for _ in range(2):
        found = moments.Moments("layer", weight, writes_residual)
        found.add(x, errors)
        fitted.append(found.compensated_weight() - weight)
        errors[0] = 1e3
    direction = torch.eye(WIDTH) if writes_residual else weight
    assert 0.04 < (fitted[0] * direction).sum() / direction.square().sum() < 0.1
    assert relative_error(fitted[1], fitted[0]) < 0.05


def test_tuning_that_does_worse_is_dropped(monkeypatch):
    dense, batches = Model(1), tokens()
    monkeypatch.setattr(tuning, "_RATE", 10.0)
    untuned = quantized(dense, calibration=batches)
    assert same_state(quantized(dense, calibration=batches, epochs=1), untuned)


def test_skipped_norms_and_other_parameters_are_not_tuned():
    dense = Model()
    model = quantized(dense, skip="layers.0", calibration=tokens(8), epochs=2)
    assert same_state(model.layers[0], dense.layers[0])
    assert torch.equal(model.embedding.weight, dense.embedding.weight)
    assert not torch.equal(model.layers[1].norm.weight, dense.layers[1].norm.weight)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_padding_does_not_count():
    dense, batches = Model(2), tokens()
    dense.embedding.weight.data[0] = 1e4 * torch.randn(WIDTH)
    mask = torch.arange(32).expand(4, 32) >= torch.tensor([0, 5, 32, 20])[:, None]
    masks = {"attention_mask": mask}
    given, zeroed = (
        quantized(dense, epochs=1, calibration=[dict(input_ids=b, **masks) for b in each])
        for each in (batches, [batch * mask for batch in batches])
    )
    assert same_state(given, zeroed)
    assert error(given, dense) < 0.5 * error(quantized(dense), dense)


def test_it_is_seeded_and_takes_any_iterable_in_any_mode():
    dense, batches = Model(1).train(), tokens()
    state = torch.get_rng_state()
    first = quantized(dense, calibration=batches, epochs=1)
    second = copy.deepcopy(dense)
    with torch.inference_mode(), torch.autocast("cpu"):
        calibration = ({"input_ids": batch.clone()} for batch in batches)
        codec.quantize_model(second, 2, calibration=calibration, epochs=1, beam=4, device="cpu")
    assert same_state(first, second)
    assert all(module.training for module in first.modules())
    assert not same_state(first, quantized(dense, calibration=batches, epochs=1, seed=1))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_layer_that_is_never_reached_is_encoded_plainly_and_named():
    model = Model(1)
    plain = quantized(model, beam=32)
    report = codec.quantize_model(model, 2, calibration=tokens(1))
    assert report.uncalibrated == ["spare"]
    assert "No calibration input reached spare" in str(report)
    assert same_state(model.spare, plain.spare)


@pytest.mark.parametrize("count", [1, 8])
def test_fewer_tokens_than_columns_do_little_harm(count):
    dense = Model()
    found = quantized(dense, calibration=[torch.arange(1, 1 + count)[None]], epochs=2)
    assert error(found, dense) < 1.1 * error(quantized(dense), dense)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return {"y": self.second(input=self.first(self.first(x).tanh()))}["y"]


class Irregular(nn.Module):
    """Changes a block's output in place, calls one twice, and reaches into another."""

    def __init__(self):
        super().__init__()
        self.pairs = nn.ModuleList([nn.ModuleList([Block(), Block()]), nn.ModuleList([Block()])])

    def forward(self, x):
        (first, second), (third,) = self.pairs
        x = second(second(first(x).mul_(-3)))
        return third.up(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        Functional,
        Irregular,
        lambda: nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(True), nn.Dropout(), nn.Linear(64, 9)),
    ],
)
def test_models_of_any_structure(build, dtype):
    dense = build().to(dtype).eval()
    *batches, x = (torch.randn(6, 128, WIDTH) * torch.logspace(0, -2, WIDTH)).to(dtype)
    found = quantized(dense, calibration=batches, epochs=1)
    assert found(x).dtype == dtype
    assert relative_error(found(x), dense(x)) < 0.5 * relative_error(quantized(dense)(x), dense(x))


def test_the_blocks_are_the_items_of_the_list_of_layers():
    model = Model()
    wrapped = nn.Sequential(nn.Identity(), model)
    weights = {m: m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear)}
    assert blocks.find_blocks(model, weights) == [*model.layers, model.spare]
    assert blocks.find_blocks(wrapped, weights) == [wrapped[0], *model.layers, model.spare]


def test_the_copy_of_a_block_is_freed_before_the_next_is_made(monkeypatch):
    build, copies, alive = replay.working_copy, [], []

    def watched(module):
        alive.append(sum(each() is not None for each in copies))
        copies.append(weakref.ref(copied := build(module)))
        return copied

    monkeypatch.setattr(replay, "working_copy", watched)
    quantized(Model(), 2.5, calibration=tokens(1))
    assert alive == [0] * 6


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_only_a_block_at_a_time_is_on_the_gpu():
    layers = [nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512)) for _ in range(2)]
    for layer in layers:
        layer.register_buffer("ballast", torch.zeros(2**14, 2**14, dtype=torch.float16))
    model, batches = nn.Sequential(*layers).half(), list(torch.randn(4, 256, 512).half())
    expected = model(batches[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    codec.quantize_model(model, 3.5, calibration=batches, device="cuda", epochs=0, beam=4)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * layers[0].ballast.nbytes
    assert all(tensor.is_cpu for tensor in model.state_dict().values())
    assert relative_error(model(batches[0]), expected) < 0.05


def test_activations_that_are_not_finite_leave_the_model_as_it_was():
    model = Model()
    model.layers[1].norm.weight.data[3] = torch.inf
    before, modules = copy.deepcopy(model), list(model.modules())
    with pytest.raises(ValueError, match=r"finite activations, got 128 .* input of layers\.1\.up"):
        codec.quantize_model(model, 2, calibration=tokens())
    assert same_state(model, before)
    assert list(model.modules()) == modules


@pytest.mark.parametrize("calibration", [None, tokens()])
def test_an_interrupted_run_resumes(monkeypatch, tmp_path, calibration):
    dense, encode, calls = Model(), Encoder.encode, []
    options = {"calibration": calibration, "epochs": 1}
    expected = quantized(dense, **options)

    def counted(self, *arguments):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return encode(self, *arguments)

    monkeypatch.setattr(Encoder, "encode", counted)
    with pytest.raises(KeyboardInterrupt):
        quantized(dense, checkpoint=tmp_path / "new", **options)
    cut, _, _ = (tmp_path / "new").iterdir()
    cut.write_bytes(cut.read_bytes()[:-9])
    assert same_state(quantized(dense, checkpoint=tmp_path / "new", **options), expected)
    assert len(calls) == 4 + 5
    dense.embedding.weight.data[0, 0] += 1
    quantized(dense, checkpoint=tmp_path / "new", **options)
    assert len(calls) == 4 + 5 + 7


def bits_of(model):
    layers = model.named_modules()
    return {name: layer.bits for name, layer in layers if isinstance(layer, codec.QuantizedLinear)}


def test_bits_by_name():
    model = quantized(Model(2), {"layers.1.up": 2, "up": 4, "*": 3})
    assert list(bits_of(model).values()) == [4, 3, 2, 3, 3]
    assert list(bits_of(quantized(Model(1), {"layers": 4, "spare": 2})).values()) == [4, 4, 2]


@pytest.mark.parametrize("budget", [2.5, 3.3])
def test_a_budget_goes_to_the_layers_that_matter(budget):
    dense = Model()
    dense.layers[1].down.weight.data *= 0.01
    model = quantized(dense, budget, calibration=tokens())
    bits = bits_of(model)
    sizes = {name: dense.get_submodule(name).weight.numel() for name in bits}
    mean = sum(bits[name] * sizes[name] for name in bits) / sum(sizes.values())
    assert budget - 0.16 < mean <= budget
    assert bits["layers.1.up"] == bits["layers.1.down"] == 2 < max(bits.values())


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"bits": 3.5}, ValueError, "got 3.5; with calibration, it may lie between"),
        ({"bits": 4.5, "calibration": tokens(1)}, ValueError, "bits must be 2, 3 or 4, got 4.5"),
        ({"bits": "3"}, ValueError, "bits must be 2, 3 or 4, got '3'"),
        ({"bits": {"*": 5}}, ValueError, r"bits\['\*'\] must be 2, 3 or 4, got 5"),
        ({"bits": {"*": 2, "upp": 3}}, ValueError, "bits must name modules .* got 'upp'"),
        ({"bits": {"layers": 3}}, ValueError, "got none for 1, such as spare"),
        ({"calibration": []}, ValueError, "calibration must hold an input"),
        ({"calibration": [torch.ones(0, 4).long()]}, ValueError, "calibration must hold an input"),
        ({"calibration": tokens(1)[0]}, TypeError, "calibration must be an iterable .* got Tensor"),
        ({"calibration": ["some text"]}, TypeError, "got str as item 0"),
        ({"epochs": -1}, ValueError, "epochs must be at least 0, got -1"),
        ({"device": "gpu"}, ValueError, "device must name .* got 'gpu'"),
        ({"device": "meta"}, ValueError, "device must name .* got 'meta'"),
        ({"device": "cuda:99"}, ValueError, "device must name .* got 'cuda:99'"),
    ],
)
def test_bad_input(options, kind, message):
    with pytest.raises(kind, match=message):
        codec.quantize_model(Model(1), **{"bits": 2} | options)


def test_a_data_loader_of_a_tensor_dataset():
    dense, rows = Model(1), torch.cat(tokens())
    loader = DataLoader(TensorDataset(rows), batch_size=5)
    wanted = quantized(dense, calibration=rows.split(5))
    assert same_state(quantized(dense, calibration=loader), wanted)
    with pytest.raises(TypeError, match="pairs, give the inputs"):
        quantized(dense, calibration=DataLoader(TensorDataset(rows, rows)))


@pytest.mark.parametrize("ids", [[[1, 2]], torch.tensor([1, 2])])
def test_token_ids_that_are_no_batch_are_named(ids):
    with pytest.raises(TypeError, match=r"input_ids must be a tensor \(batch, length\)"):
        quantized(Model(1), calibration=[{"input_ids": ids}])


def test_a_models_own_error_names_the_calibration_input():
    with pytest.raises(RuntimeError, match=r"calibration inputs of shapes \[\(2, 3\)"):
        quantized(Model(1), calibration=[torch.rand(2, 3)])


@pytest.mark.parametrize("part", ["model", "forward", "blocks"])
def test_a_compiled_model_is_calibrated_as_the_plain_one(part):
    def backend(*_):
        raise AssertionError("calibration compiled the model")

    model, batches = Model(2), tokens()
    wanted, given = quantized(model, calibration=batches, epochs=1), model
    if part == "model":
        given = torch.compile(model, backend=backend)
    elif part == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    else:
        for block in model.layers:
            block.compile(backend=backend)
    codec.quantize_model(given, 2, calibration=batches, epochs=1, beam=4)
    assert same_state(model, wanted)
