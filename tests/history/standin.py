"""The real history/ and Makefile around a tiny package, a tiny torch and ordinary benchmarks.

For tests of asv, git and the verdict, which the real torch would only slow down.
"""

import json
import os
import shutil
import site
import sys
import venv

from tests.history.project import ROOT, Project

SITE_PACKAGES = "lib/python{}.{}/site-packages".format(*sys.version_info)
TORCH = """
from types import SimpleNamespace
__version__ = {version!r}
cuda = SimpleNamespace(is_available=bool)
device = lambda kind: SimpleNamespace(type=kind)
"""
SMALL_SUITE = """
import fastkern

class Levels:
    params = [1, 2]
    unit = "seconds"

    def track_time(self, size):
        return size * fastkern.LEVEL * 1e-6
"""
_INSTALL = (
    "python -S -c \"import shutil; shutil.copytree('src/fastkern', "
    f"'{{env_dir}}/{SITE_PACKAGES}/fastkern', dirs_exist_ok=True, copy_function=shutil.copy)\""
)


def new_python(folder, *paths):
    """A Python that finds only what is in these folders."""
    venv.create(folder, symlinks=True)
    (folder / SITE_PACKAGES / "paths.pth").write_text("".join(f"{path}\n" for path in paths))
    return folder / "bin" / "python"


class StandIn(Project):
    def __init__(self, folder, cloned_from=None, suite=SMALL_SUITE):
        self.home, self.root = folder / "home", folder / "project"
        self.home.mkdir(parents=True)
        self.root.mkdir()
        if cloned_from:
            self.git("clone", cloned_from, ".")
        else:
            self._populate(suite)
        self.write(self.home / "packages/torch.py", TORCH.format(version="0.0"))
        paths = self.home / "packages", self.root / "src", *site.getsitepackages(), *sys.path
        inherited = (path for path in paths if path and not str(path).startswith(f"{ROOT}/src"))
        self.python = new_python(self.root / ".venv", *(p for p in inherited if p != str(ROOT)))
        for stamp in ("torch", "compilers", "bench"):
            (self.root / ".venv" / f".has-{stamp}").touch()

    def _populate(self, suite):
        junk = shutil.ignore_patterns("__pycache__", "results")
        shutil.copytree(ROOT / "history", self.root / "history", ignore=junk)
        harness = (f"benchmarks/harness/{name}.py" for name in ("__init__", "machine", "selection"))
        for name in (
            *harness,
            "benchmarks/__init__.py",
            "Makefile",
            "pyproject.toml",
            ".gitignore",
        ):
            self.write(name, (ROOT / name).read_text())
        self.write("benchmarks/harness/suite.py", "selected = tracked_classes = lambda *_: []\n")
        self.write("benchmarks/plain.py", suite)
        shutil.copy(ROOT / "asv.conf.json", self.root)
        self.configure(build_command=[], install_command=[_INSTALL], uninstall_command=[])
        self.git("init", "--initial-branch=main")

    @property
    def environment(self):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("MAKE", "GITHUB_", "PIP_", "PYTHON"))
        }
        # Bytecode is checked by size and second, which two commits here can share.
        fresh = {"PYTHONDONTWRITEBYTECODE": "1"}
        links = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.home)}
        return inherited | fresh | links | {"HOME": str(self.home)}

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def configure(self, **settings):
        path = self.root / "asv.conf.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    def commit_level(self, level, message="change"):
        self.write("src/fastkern/__init__.py", f"LEVEL = {level}\n")
        return self.commit(message)

    def module(self, *arguments):
        return self.run(self.python, "-m", *arguments)


def rows(markdown):
    """The cells of a Markdown table, less its head."""
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.strip("|").split(" | ")] for line in lines[2:]]
