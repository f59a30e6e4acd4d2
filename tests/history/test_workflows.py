"""What keeps forks away from the runners and the tokens. actionlint checks the syntax."""

import re

import pytest

from tests.history.project import ROOT

yaml = pytest.importorskip("yaml")

WORKFLOWS = {
    p.stem: yaml.safe_load(p.read_text()) for p in sorted(ROOT.glob(".github/workflows/*"))
}
every_job = pytest.mark.parametrize(
    ("workflow", "job"),
    [
        pytest.param(workflow, job, id=f"{file}-{name}")
        for file, workflow in WORKFLOWS.items()
        for name, job in workflow["jobs"].items()
    ],
)


def triggers(workflow):
    found = workflow[True]  # YAML reads the key `on` as a boolean.
    return {found} if isinstance(found, str) else set(found)


def uses(job, action):
    return [step.get("with", {}) for step in job["steps"] if action in step.get("uses", "")]


@every_job
def test_only_reviewed_code_reaches_our_runners_and_only_main_a_write_token(workflow, job):
    is_ours, rights = "self-hosted" in job["runs-on"], job.get("permissions", {})
    writes, checkouts = "write" in rights.values(), uses(job, "actions/checkout")
    assert workflow["permissions"] == {"contents": "read"}
    assert "pull_request_target" not in triggers(workflow)
    assert not (is_ours and writes)
    if is_ours or writes:
        assert "pull_request" not in triggers(workflow)
        assert "github.ref == 'refs/heads/main'" in job["if"]
    if is_ours:
        assert triggers(workflow) <= {"push", "schedule", "workflow_dispatch"}
        assert re.search(r"vars\.\w+_RUNNER == 'true'", job["if"])
    for checkout in checkouts:
        assert checkout.get("persist-credentials", True) == (rights.get("contents") == "write")
        if "ref" in checkout:
            assert (triggers(workflow), job["needs"]) == ({"workflow_dispatch"}, "reviewed")
            assert not writes
            assert "cancelled" not in job["if"]
    if "pull-requests" in rights:
        paths = [each["path"] for each in uses(job, "download-artifact")]
        assert all(path.startswith("${{ runner.temp }}") for path in paths)


@every_job
def test_steps_only_call_our_own_commands(workflow, job):
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))
    for command in {step["run"] for step in job["steps"] if "run" in step} - {".ci/run"}:
        assert "${{" not in command
        program, *words = re.sub(r'\w+=".*?"|\| tee.*|--silent', "", command).split()
        is_target = program == "make" and set(words) <= targets
        assert is_target or command.startswith("python3 -m history.github ")
    assert all(step["shell"] == "bash" for step in job["steps"] if "|" in step.get("run", ""))


def test_a_fork_without_runners_gets_a_history_and_a_site():
    jobs = WORKFLOWS["history"]["jobs"]
    assert (jobs["cpu"]["runs-on"], "vars." in jobs["cpu"]["if"]) == ("ubuntu-latest", False)
    assert "cpu" in jobs["publish"]["needs"]
    assert jobs["publish"]["if"].startswith("always()")
    assert uses(jobs["publish"], "upload-pages-artifact") == [{"path": ".asv/html"}]
    assert jobs["deploy"]["permissions"] == {"pages": "write", "id-token": "write"}
    assert WORKFLOWS["comment"][True]["workflow_run"]["workflows"] == [WORKFLOWS["verdict"]["name"]]
