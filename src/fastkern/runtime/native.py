"""Builds `launcher.cpp` on first use and keeps the result on disk."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch.autograd import forward_ad
from torch.utils._mode_utils import no_dispatch

from fastkern.runtime import cache, driver, routing
from fastkern.runtime.launcher import CAPACITY, Launcher, PythonLauncher

_SOURCE = Path(__file__).with_name("launcher.cpp")
_MODULE = "fastkern_launcher"
_first_use = threading.Lock()


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX") or os.environ.get("CC"):
        return shlex.split(chosen)
    if found := shutil.which("g++") or shutil.which("clang++"):
        return [found]
    raise RuntimeError("no C++ compiler found; install g++ or clang++, or set CXX")


def _command(target: Path) -> list[str]:
    import triton

    torch_folder = Path(torch.__file__).parent
    return [
        *_compiler(),
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", str(_SOURCE), "-o", str(target)),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{sysconfig.get_path('include', 'posix_prefix')}",
        f"-I{torch_folder / 'include'}",
        f"-I{Path(triton.__file__).parent / 'backends' / 'nvidia' / 'include'}",
        *(f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu", "-lstdc++"),
    ]


def _compile(target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with cache.written_aside(target) as draft:
        command = _command(draft)
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{command[0]} exited with {done.returncode}: {done.stderr[:2000]}")


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not an extension module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_module() -> ModuleType:
    # The inline accessors tie a build to one exact PyTorch.
    build = f"{torch.__version__} {torch.version.git_version} {torch.compiled_with_cxx11_abi()}"
    source = _SOURCE.read_bytes() + _SOURCE.with_name("direct.h").read_bytes()
    digest = hashlib.sha256(source + build.encode()).hexdigest()[:16]
    path = cache.directory() / f"launcher-{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"
    try:
        return _import(path)
    except ImportError:
        _compile(path)
        return _import(path)


def configure(module: ModuleType) -> None:
    with no_dispatch(), torch._C.DisableTorchFunction():
        sample = torch.empty(0)
    module.configure(
        sample,
        sample._cdata,
        routing.PLAIN_TYPES,
        torch.Tensor.__dlpack_c_exchange_api__,
        vars(forward_ad),
        torch._C._cuda_getDevice,
        driver.check,
        driver.address_of("cuLaunchKernelEx"),
        driver.address_of("cuCtxGetCurrent"),
        driver.address_of("cuCtxPushCurrent_v2"),
        driver.address_of("cuCtxPopCurrent_v2"),
    )


@functools.cache
def _configured() -> ModuleType | None:
    try:
        built = load_module()
        configure(built)
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        warnings.warn(
            f"fastkern could not build its C++ launcher, so it launches from Python: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return built


def module() -> ModuleType | None:
    """None, after one warning, if it cannot be built."""
    with _first_use:
        return _configured()


def new_launcher(route: Callable[..., torch.Tensor]) -> Launcher:
    """A launcher that hands the calls it cannot replay to `route`."""
    built = module()
    launcher: Launcher = (built.Launcher if built else PythonLauncher)(route, CAPACITY)
    return launcher
