"""A copy of the project in a repository of its own, with no GPU and no package index."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from fastkern.runtime import cache

ROOT = Path(__file__).parents[2]
_FILES = ("pyproject.toml", "asv.conf.json", "Makefile", "README.md", "LICENSE", ".gitignore")

# A different fault in the portable path of each activation but silu_and_mul_quant.
FAULTS = """

import fastkern.activation.ops as real

def silu_and_mul(x, out=None):
    return [real.silu_and_mul(x, out) for _ in range(4)][-1]

def gelu_and_mul(x, out=None):
    return real.gelu_and_mul(x, out).float().half().to(x.dtype)

def gelu_tanh_and_mul(x, out=None):
    return real.gelu_tanh_and_mul(x, out) * float("nan")

def gelu_quick(x, out=None):
    import os
    os._exit(1)
"""


class Project:
    def __init__(self, folder, cloned_from=None):
        self.home, self.root = folder / "home", folder / "project"
        self.package = self.root / "src" / "fastkern"
        self.home.mkdir(parents=True)
        self.root.mkdir()
        if cloned_from:
            self.git("clone", cloned_from, ".")
            return
        for name in ("src", "benchmarks", "history"):
            junk = shutil.ignore_patterns("__pycache__", "*.egg-info", "results")
            shutil.copytree(ROOT / name, self.root / name, ignore=junk)
        for name in _FILES:
            shutil.copy(ROOT / name, self.root)
        self.git("init", "--initial-branch=main")

    @property
    def environment(self):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("MAKE", "GITHUB_")) and name not in ("TORCH", "PYTHONPATH")
        }
        compiled = {
            "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", f"{Path.home()}/.triton/cache"),
            "FASTKERN_CACHE_DIR": str(cache.directory()),
        }
        isolated = {"HOME": str(self.home), "PIP_NO_INDEX": "1", "CUDA_VISIBLE_DEVICES": ""}
        return inherited | compiled | isolated | {"PYTHON": sys.executable}

    def run(self, *command):
        options = {"cwd": self.root, "env": self.environment, "timeout": 1200}
        return subprocess.run(command, capture_output=True, text=True, **options)

    def succeed(self, *command):
        done = self.run(*command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def make(self, *arguments):
        return self.succeed("make", "--silent", *arguments)

    def git(self, *arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        return self.succeed("git", *identity, *arguments)

    def commit(self, message="change"):
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", message)
        return self.git("rev-parse", "HEAD")

    def plant_faults(self):
        with (self.package / "activation" / "__init__.py").open("a") as file:
            file.write(FAULTS)

    def name_machine(self, name):
        entry = {"machine": name, "cpu": f"processor of {name}"}
        (self.home / ".asv-machine.json").write_text(json.dumps({name: entry, "version": 1}))

    def asv(self, *arguments):
        return self.run(".venv/bin/python", "-m", "asv", *arguments)

    def results(self, revision):
        (path,) = self.root.glob(f".asv/results/*/{self.git('rev-parse', revision)[:8]}-*.json")
        return json.loads(path.read_text())
