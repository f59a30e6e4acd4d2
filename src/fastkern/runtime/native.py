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
import tempfile
import threading
import warnings
from pathlib import Path
from types import ModuleType

import torch

from fastkern.runtime import cache, driver, torch_compat, triton_compat
from fastkern.runtime.launcher import CAPACITY, Launcher, PythonLauncher, Routes

_SOURCE = Path(__file__).with_name("launcher.cpp")
_MODULE = "fastkern_launcher"
_DRIVER_FUNCTIONS = (
    "cuLaunchKernelEx",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
)
_first_use = threading.Lock()


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX") or os.environ.get("CC"):
        return shlex.split(chosen)
    if found := shutil.which("g++") or shutil.which("clang++"):
        return [found]
    raise RuntimeError("no C++ compiler found; install g++ or clang++, or set CXX")


def shared_library(source: Path, flags: list[str]) -> bytes:
    """Compiles one C++ file. Raises RuntimeError if there is no compiler, or if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "library.so"
        command = [*_compiler(), "-std=c++20", "-shared", "-fPIC", str(source), "-o", str(target)]
        done = subprocess.run(
            [*command, *flags, "-lstdc++"], capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            raise RuntimeError(f"{command[0]} exited with {done.returncode}: {done.stderr[:2000]}")
        return target.read_bytes()


def _compile() -> bytes:
    torch_folder = Path(torch.__file__).parent
    flags = [
        *("-O2", "-DNDEBUG"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{sysconfig.get_path('include', 'posix_prefix')}",
        f"-I{torch_folder / 'include'}",
        f"-I{triton_compat.cuda_headers()}",
        *(f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
    return shared_library(_SOURCE, flags)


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
    name = f"launcher-{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"
    try:
        return _import(cache.cached(name, _compile))
    except ImportError:
        # A shared cache may hold another machine's build.
        return _import(cache.cached(name, _compile, rebuild=True))


def configure(module: ModuleType) -> None:
    addresses = map(driver.address_of, _DRIVER_FUNCTIONS)
    module.configure(*torch_compat.launcher_settings(), driver.check, *addresses)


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


def new_launcher(routes: Routes) -> Launcher:
    built = module()
    launcher: Launcher = (built.Launcher if built else PythonLauncher)(routes, CAPACITY)
    return launcher
