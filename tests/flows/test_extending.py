import json
import os
import shutil

import pytest

from regraft.checkpoints.layouts.registry import LAYOUTS
from regraft.train.launch.backends import BACKENDS
from tests.support import api
from tests.support.commands import REPOSITORY, wait_until
from tests.support.extension import NestedCheckpoint, RoundsBackend
from tests.support.models import assert_same, expected_graft, weights


@pytest.fixture
def extended():
    before = [(each, each[:]) for each in (LAYOUTS, BACKENDS)]
    LAYOUTS.append(NestedCheckpoint)
    BACKENDS.append(RoundsBackend)
    yield
    for extended_list, items in before:
        extended_list[:] = items


def test_a_layout_and_a_back_end_each_take_one_class_and_one_line(
    extended, flow_here, server, config, family, tmp_path, states
):
    output, root = flow_here("run", config("train.launcher=rounds", "retention={undo: exact}")), tmp_path / "out"
    for said in (
        "rounds: two are planned",
        "progress: step 2/2",
        "training finished, at round-2",
    ):
        assert said in output
    assert states(root) == {"round-1": "final", "round-2": "grafted"}
    assert not (root / "round-1/policy/model.safetensors").exists()
    assert (root / "round-1/policy/config.json").exists()
    assert_same(weights(root / "round-1/residued"), expected_graft(family.base, **family.pair))
    flow_here("ungraft", root / "round-1", "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), weights(family.base))
    run = api.flow_run(server, root)
    before = {"preflight", "resolve inputs", "graft round-1", "verify round-1"}
    wait_until(lambda: api.upstream_of(server, run, "clean up round-1") == before, 60)


@pytest.fixture
def with_stamp(flow, tmp_path):
    """Runs a command from a copy of the source that has one more package, named in the list of stages."""
    package = shutil.copytree(REPOSITORY / "src/regraft", tmp_path / "source/regraft")
    shutil.copytree(REPOSITORY / "tests/support/stamp", package / "stages/stamp")
    listing = (package / "flows/stages.py").read_text()
    listing = listing.replace("STAGES: list", "from regraft.stages.stamp import Stamp\nSTAGES: list")
    listing = listing.replace("    Audit(),", "    Audit(),\n    Stamp(after=[Verify], before=[CleanUp]),")
    (package / "flows/stages.py").write_text(listing)
    env = {"PYTHONPATH": f"{package.parent}{os.pathsep}{os.environ['PYTHONPATH']}"}
    return lambda *arguments: flow(*arguments, env=env).finish()


def test_a_stage_with_settings_an_output_and_a_hold_takes_one_package_and_one_line(with_stamp, root, family, tmp_path):
    inputs = "--base", family.base, "--instruct", family.instruct
    settings = "--set=stamp={text: fine, but: [checkpoint-9]}", f"--set=publish.backup={tmp_path / 'backup'}"
    with_stamp("merge", root, *inputs, "--cleanup", *settings)
    with_stamp("clean", root)
    status = with_stamp("status", root, "--json")  # The log comes first.
    held, cleaned, newest = json.loads(status[status.index("{") :])["checkpoints"]
    assert (held["state"], held["stamp"], held["kept_because"]) == ("grafted", None, "it has no stamp")
    assert (cleaned["state"], cleaned["stamp"], newest["stamp"]) == ("final", "fine", "fine")
    with_stamp("restore", tmp_path / "backup", restored := tmp_path / "restored")
    stamps = {path.name: path.read_text() for path in restored.glob("*.stamp")}
    assert stamps == {"checkpoint-10.stamp": "fine", "checkpoint-100.stamp": "fine"}


def test_a_launcher_that_no_back_end_has_is_wrong_usage(cli, config):
    assert "should be one of auto, python" in cli("run", config("train.launcher=rounds"), "--dry-run", status=2)
