import json

import pytest

from history import register


@pytest.mark.parametrize("others", [[], ["mine"], ["first", "second"]])
def test_registering_keeps_what_asv_knows(monkeypatch, tmp_path, others):
    monkeypatch.setenv("HOME", str(tmp_path))
    path, entries = tmp_path / ".asv-machine.json", {name: {"machine": name} for name in others}
    path.write_text(json.dumps(entries | {"version": 1}))
    assert register.register() == register.register()
    known = json.loads(path.read_text())
    assert entries.items() <= known.items()
    assert len(known) - 1 == {0: 1, 1: 1, 2: 3}[len(others)]
