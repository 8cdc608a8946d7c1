import json
import sys

import pytest

from tests.support.commands import REPOSITORY
from tests.support.models import edit_json


@pytest.fixture
def finished(root):
    """The run's last checkpoint says that training is over."""
    edit_json(root / "checkpoint-100/trainer_state.json", max_steps=100)
    return root


@pytest.fixture
def merging(flow, family, finished):
    """Starts the merge flow with this `publish` section."""

    def start(*flags, env=None, **publish):
        settings = [f"--set=publish={json.dumps(publish, default=str)}", "--set=merge.retries=0"]
        pair = ["--base", family.base, "--instruct", family.instruct]
        return flow("merge", finished, *pair, *settings, *flags, env=env)

    return start


@pytest.fixture
def runpodctl(tmp_path, monkeypatch):
    """A pod. Returns a function that lists the calls of its runpodctl."""
    program, calls = tmp_path / "bin/runpodctl", tmp_path / "runpodctl.log"
    program.parent.mkdir()
    calls.touch()
    program.write_text(f"#!{sys.executable}\n{(REPOSITORY / 'tests/support/runpodctl.py').read_text()}")
    monkeypatch.setenv("RUNPODCTL_LOG", str(calls))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.setenv("RUNPOD_POD_ID", "pod123")
    monkeypatch.delenv("RUNPOD_VOLUME_ID", raising=False)
    return lambda: calls.read_text().splitlines()
