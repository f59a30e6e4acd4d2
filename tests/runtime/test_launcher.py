"""Both launchers, on CPU tensors, against a driver that records instead of launching."""

import ctypes
import gc
import shutil
import struct
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases.activation import Activation
from benchmarks.harness import bare
from fastkern.runtime import direct, driver, native, program, torch_compat
from fastkern.runtime.launcher import PythonLauncher, Routes
from fastkern.runtime.op import Op
from fastkern.runtime.plan import SCRATCH_SLOT
from fastkern.runtime.program import NO_SLOT, Program
from tests.machine_code import H100

triton = pytest.importorskip("triton")
bindings = pytest.importorskip("cuda.bindings.driver")

CONTEXT, FUNCTION = 0xC0FFEE, 0xF00D
ROUTED, DIFFERENTIATED = object(), object()
ROUTES = Routes(lambda *_: ROUTED, lambda *_: DIFFERENTIATED)


def make_program(launches=1, slot=1):
    words = [FUNCTION, 3, 2, 1, 128, 64, 1, 4, 0, 0, slot, 24, NO_SLOT, -7, NO_SLOT, 0] * launches
    return Program(
        CONTEXT,
        struct.pack(f"{len(words)}q", *words),
        ((partial(torch.zeros, 4), partial(torch.ones, 4)),),
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("driver") / "fake.so"
    include = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", source, "-o", built], check=True)
    return ctypes.CDLL(str(built))


class FakeBindings:
    """The real types of cuda-bindings, with the functions of the fake driver."""

    def __init__(self, library):
        self.library = library

    def __getattr__(self, name):
        assert name.startswith("CU"), f"the fake driver has no {name}"
        return getattr(bindings, name)

    def _function(self, name):
        return getattr(self.library, f"{name}_v2", None) or getattr(self.library, name)

    def _query(self, name, result):
        return self._function(name)(ctypes.byref(result)), result.value or 0

    def cuGetProcAddress(self, name, *_):
        return 0, ctypes.cast(self._function(name.decode()), ctypes.c_void_p).value

    def cuGetErrorString(self, _):
        return 0, b"planted"

    def cuCtxGetCurrent(self):
        return self._query("cuCtxGetCurrent", ctypes.c_void_p())

    def cuCtxGetDevice(self):
        return self._query("cuCtxGetDevice", ctypes.c_int())

    def cuCtxPopCurrent(self):
        return self._query("cuCtxPopCurrent", ctypes.c_void_p())

    def cuCtxPushCurrent(self, context):
        return (self._function("cuCtxPushCurrent")(ctypes.c_void_p(context)),)

    def cuLaunchKernelEx(self, config, kernel, parameters, _):
        pointers = map(ctypes.c_void_p, (config.getPtr(), int(kernel), parameters))
        return (self.library.cuLaunchKernelEx(*pointers, None),)


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    """A copy of its own keeps the fake driver away from the real ops in this process."""
    built = Path(native.load_module().__file__)
    return native._import(Path(shutil.copy(built, tmp_path_factory.mktemp("launcher"))))


@pytest.fixture
def fake(library, monkeypatch):
    state = SimpleNamespace(
        launches=ctypes.c_int64.in_dll(library, "launches"),
        status=ctypes.c_int64.in_dll(library, "next_status"),
        last=(ctypes.c_int64 * 13).in_dll(library, "last_launch"),
        current_device=-1,  # The index of the CPU.
    )
    state.launches.value = state.status.value = 0
    monkeypatch.setattr(driver, "api", lambda: FakeBindings(library))
    monkeypatch.setattr(torch_compat, "current_device", lambda: state.current_device)
    monkeypatch.setattr(torch_compat, "current_stream", lambda _: 0)
    return state


@pytest.fixture
def c_launcher(fake, module):
    native.configure(module)
    return module.Launcher(ROUTES, 64)


@pytest.fixture(params=["C++", "Python"])
def launcher_type(request, fake):
    return type(request.getfixturevalue("c_launcher")) if request.param == "C++" else PythonLauncher


@pytest.fixture
def launcher(launcher_type):
    return launcher_type(ROUTES, 64)


def test_replay_launches_with_the_new_addresses(launcher, fake):
    launcher.record(make_program(launches=2), torch.empty(4), torch.empty(8))
    out, x = torch.empty(4), torch.empty(8)
    assert launcher.replay(out, x) is out
    assert fake.launches.value == 4
    configuration = [CONTEXT, FUNCTION, 3, 2, 1, 128, 64, 1, 0]
    assert list(fake.last) == [*configuration, out.data_ptr(), x.data_ptr() + 24, -7, 0]


def test_absent_out_is_allocated_anew(launcher, fake):
    first = launcher.record(make_program(), None, torch.empty(8))
    second = launcher.replay(None, torch.empty(8))
    assert fake.last[9] == second.data_ptr() != first.data_ptr()


def test_scratch_is_allocated_for_each_call_and_then_released(launcher, fake):
    made = []

    def allocate():
        tensor = torch.empty(64)
        made.append((weakref.ref(tensor), tensor.data_ptr()))
        return tensor

    program = make_program(slot=SCRATCH_SLOT)._replace(scratch=(allocate, allocate))
    launcher.record(program, None, torch.empty(8))
    launcher.replay(None, torch.empty(8))
    assert [reference() for reference, _ in made] == [None, None]
    assert fake.last[10] == made[1][1] + 24


def test_the_quick_allocator_serves_only_the_current_device(c_launcher, fake):
    x = torch.empty(8)
    assert c_launcher.record(make_program(), None, x).tolist() == [0] * 4
    fake.current_device = 1
    assert c_launcher(None, x).tolist() == [1] * 4


@pytest.mark.parametrize(
    ("own", "used"), [(0xBEEF, 0xBEEF), (0xBAD, CONTEXT)], ids=["same device", "another"]
)
def test_the_callers_context_serves_its_own_device_and_stays(launcher, fake, own, used):
    driver.api().cuCtxPushCurrent(own)
    launcher.record(make_program(), None, torch.empty(8))
    assert (fake.last[0], driver.api().cuCtxPopCurrent()[1]) == (used, own)


def test_several_outputs_are_allocated_and_addressed(launcher, fake):
    program = make_program(slot=SCRATCH_SLOT + 2)
    launcher.record(program._replace(outputs=program.outputs * 3), None, torch.empty(8))
    first, second, third = launcher.replay(None, torch.empty(8))
    assert len({first.data_ptr(), second.data_ptr(), third.data_ptr()}) == 3
    assert fake.last[9:11] == [first.data_ptr(), third.data_ptr() + 24]


def test_state_gets_a_new_version_and_its_overlaps_are_in_the_key(launcher_type):
    launcher = launcher_type(ROUTES._replace(written=1 << 2), 64)
    x, state = torch.empty(8), torch.empty(8)
    launcher.record(make_program(), None, x, state)
    launcher.replay(None, x, state)
    assert (x._version, state._version) == (0, 2)
    assert launcher.replay(None, x, x) is None


def test_an_input_whose_values_are_checked_is_always_routed(c_launcher):
    launcher, x = type(c_launcher)(ROUTES._replace(routed=1 << 2), 64), torch.empty(8)
    for offsets in (None, x):
        launcher.record(make_program(), None, x, offsets)
        assert (launcher(None, x, offsets) is ROUTED) == (offsets is not None)


def test_only_a_known_allocating_call_goes_straight_to_autograd(c_launcher):
    out, x = torch.empty(4), torch.empty(8, requires_grad=True)
    assert c_launcher(None, x) is ROUTED
    c_launcher.record(make_program(), None, x)
    c_launcher.record(make_program(), out, x)
    assert (c_launcher(None, x), c_launcher(out, x)) == (DIFFERENTIATED, ROUTED)


def test_writing_out_bumps_its_version(launcher):
    out, x = torch.empty(4), torch.empty(8)
    launcher.record(make_program(), out, x)
    launcher.replay(out, x)
    assert (out._version, x._version) == (2, 0)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.empty(2, 8, dtype=torch.int32)},
        {"x": torch.empty(3, 8)},
        {"x": torch.empty(1, 2, 8)},
        {"x": torch.empty(2, 16)[:, :8]},
        {"x": torch.empty(17)[1:].view(2, 8)},
        {"x": torch.empty(2, 8, device="meta")},
        {"x": freed(torch.empty(2, 8))},
        {"out": None},
        {"out": torch.empty(5)},
        {"number": 2},
        {"number": 1.0},
        {"number": True},
        {"number": 2**64 + 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_difference_misses(launcher, fake, change):
    call = {"out": torch.empty(4), "x": torch.empty(2, 8), "number": 1}
    launcher.record(make_program(), *call.values())
    assert launcher.replay(*(call | change).values()) is None
    assert fake.launches.value == 1


def test_overlap_is_part_of_the_key(launcher):
    buffer = torch.empty(64)
    x = buffer[16:32]
    launcher.record(make_program(), torch.empty(8), x)
    for start in (12, 16, 28):
        assert launcher.replay(buffer[start : start + 8], x) is None
    for start in (8, 32):
        assert launcher.replay(buffer[start : start + 8], x) is not None
    launcher.record(make_program(), buffer[16:24], x)
    assert launcher.replay(buffer[16:24], x) is not None
    assert launcher.replay(buffer[20:28], x) is None


def test_the_cache_is_bounded_and_releases_what_it_evicts(launcher):
    program = make_program()
    references = sys.getrefcount(program)
    for rows in range(1, 1000):
        launcher.record(program, None, torch.empty(rows))
        assert launcher.replay(None, torch.empty(rows)) is not None
    assert len(launcher) == sys.getrefcount(program) - references == 64


def test_a_call_keeps_no_tensor_alive(c_launcher):
    out, x = torch.empty(4), torch.empty(8)
    before = sys.getrefcount(out), sys.getrefcount(x)
    c_launcher.record(make_program(), out, x)
    for _ in range(100):
        c_launcher(out, x)
    assert (sys.getrefcount(out), sys.getrefcount(x)) == before


def test_a_failed_launch_raises(launcher, fake):
    fake.status.value = 701
    with pytest.raises(RuntimeError, match=r"CUDA error 701 .*planted"):
        launcher.record(make_program(), None, torch.empty(8))


def test_threads_may_evict_each_others_programs(launcher, fake):
    def work(seed):
        for step in range(300):
            x = torch.empty(1 + (seed * 31 + step) % 200)
            if launcher.replay(None, x) is None:
                launcher.record(make_program(), None, x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert fake.launches.value == 1200


class Subclass(torch.Tensor):
    pass


class Passive(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_special_tensors_are_routed_although_their_key_is_known(c_launcher):
    x = torch.empty(8)
    c_launcher.record(make_program(), None, x)
    special = [
        x.as_subclass(Subclass),
        x._neg_view(),
        torch._efficientzerotensor(8),
        torch._to_functional_tensor(x),
        x.to_sparse(),
        x.tolist(),
    ]
    assert [c_launcher(None, tensor) for tensor in special] == [ROUTED] * len(special)
    with torch.no_grad():
        assert c_launcher(None, torch.nn.Parameter(x)) is not ROUTED


@pytest.mark.parametrize(
    "observer", [Passive, partial(FlopCounterMode, display=False), forward_ad.dual_level]
)
def test_modes_are_routed(c_launcher, observer):
    x = torch.empty(8)
    c_launcher.record(make_program(), None, x)
    with observer():
        assert c_launcher(None, x) is ROUTED
    assert c_launcher(None, x) is not ROUTED


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_and_transforms_are_routed(c_launcher):
    x = torch.empty(8)
    c_launcher.record(make_program(), None, x)
    results = []

    def observed(argument):
        results.append(c_launcher(None, x))
        return argument + 1

    torch.jit.trace(observed, x, check_trace=False)
    torch.vmap(observed)(x)
    assert results == [ROUTED, ROUTED]


@pytest.mark.parametrize(
    "program",
    [
        make_program(slot=2),
        make_program(slot=SCRATCH_SLOT),
        make_program(slot=SCRATCH_SLOT + 1),
        make_program()._replace(outputs=()),
        make_program()._replace(words=make_program().words[:-8]),
        (1, 2),
    ],
)
def test_a_malformed_program_is_refused(c_launcher, fake, program):
    with pytest.raises(ValueError, match="well-formed"):
        c_launcher.record(program, None, torch.empty(8))
    assert fake.launches.value == 0


def test_the_benchmarks_bare_launch_repeats_the_ops_own(fake, monkeypatch):
    monkeypatch.setattr(program, "describe_gpu", lambda _: H100)
    monkeypatch.setattr(program, "load", lambda *_: (FUNCTION, 256, 0, 0))
    monkeypatch.setattr(driver, "primary_context", lambda _: CONTEXT)
    monkeypatch.setattr(
        Op, "execute", lambda op, out, *i: op._plan_and_launch(op.expected(i), out, i)
    )
    case = Activation("silu_and_mul", "bf16", "4x512")
    (x,) = inputs = case.inputs(torch.device("cpu"))
    calls = bare.bind(case, inputs)
    assert fake.launches.value == 0
    gc.collect()
    out = calls.allocating()
    first = list(fake.last)
    assert calls.with_out() == 0
    assert (fake.launches.value, list(fake.last)) == (2, first)
    assert first[1:] == [
        FUNCTION,
        4,
        1,
        1,
        256,
        0,
        1,
        0,
        out.data_ptr(),
        x.data_ptr(),
        x.data_ptr() + 1024,
        1024,
    ]


@pytest.mark.parametrize("language", ["C++", "Python"])
def test_direct_launch(c_launcher, module, fake, language):
    launch = module.launch if language == "C++" else direct.launch_from_python
    launch(CONTEXT, FUNCTION, 256, True, -1, 7, struct.pack("4q", 1, -2, 3, 4))
    assert list(fake.last) == [CONTEXT, FUNCTION, 7, 1, 1, 256, 0, 1, 0, 1, -2, 3, 4]


def test_tables_agree_and_cover_only_plain_matrices(c_launcher, module):
    tabulate, x = module.tabulate, torch.ones(8, 16)
    for other in (x[:, 8:], x[:0, :8], x[:, 2:10], x[:, ::2], x[:1, :8].expand(5, 8)):
        assert tabulate([x[:, :8], other]) == direct.tabulate([x[:, :8], other])
    short = x.clone()
    short.untyped_storage().resize_(4)
    special = [x._neg_view(), x.clone().requires_grad_(), x.to_sparse(), x.to("meta"), short]
    for other in (None, x[0], x[:, 1:], x.half(), *special):
        assert tabulate([x, other]) is None
    assert tabulate([]) is tabulate(x) is tabulate([x[0]]) is None
