"""What keeps forks away from the runners and the token. actionlint checks the syntax."""

import re

import pytest

from tests.history.project import ROOT

yaml = pytest.importorskip("yaml")

WORKFLOWS = [yaml.safe_load(path.read_text()) for path in (ROOT / ".github/workflows").iterdir()]
JOBS = [
    pytest.param(workflow, job, id=name)
    for workflow in WORKFLOWS
    for name, job in workflow["jobs"].items()
]


@pytest.mark.parametrize(("workflow", "job"), JOBS)
def test_only_main_reaches_our_runners_and_the_write_token(workflow, job):
    triggers = workflow[True]  # YAML reads the key `on` as a boolean.
    triggers = {triggers} if isinstance(triggers, str) else set(triggers)
    is_ours, writes = "self-hosted" in job["runs-on"], "permissions" in job
    assert workflow["permissions"] == {"contents": "read"}
    assert triggers <= {"push", "pull_request", "schedule", "workflow_dispatch"}
    assert not (is_ours and writes)
    if is_ours or writes:
        assert "pull_request" not in triggers
        assert "github.ref == 'refs/heads/main'" in job["if"]
    assert job["steps"][0]["with"].get("persist-credentials", True) == writes


@pytest.mark.parametrize(("workflow", "job"), JOBS)
def test_steps_only_call_make(workflow, job):
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))
    commands = [step["run"] for step in job["steps"] if "run" in step]
    assert commands
    for command in set(commands) - {".ci/run"}:
        program, *words = re.sub(r'\w+=".*?"|>>.*|--silent', "", command).split()
        assert (program, set(words) <= targets, "${{" in command) == ("make", True, False)
