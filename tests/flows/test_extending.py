import pytest

from regraft.checkpoints.layouts.registry import LAYOUTS
from regraft.flows.stages import STAGES
from regraft.stages.cleanup.stage import CleanUp
from regraft.stages.graft.verify import Verify
from regraft.train.launch.backends import BACKENDS
from tests.support import api
from tests.support.commands import wait_until
from tests.support.extension import NestedCheckpoint, RoundsBackend, Stamp
from tests.support.models import assert_same, expected_graft, weights


@pytest.fixture
def extended():
    before = [(each, each[:]) for each in (STAGES, LAYOUTS, BACKENDS)]
    STAGES.append(Stamp(after=[Verify], before=[CleanUp]))
    LAYOUTS.append(NestedCheckpoint)
    BACKENDS.append(RoundsBackend)
    yield
    for extended_list, items in before:
        extended_list[:] = items


def test_a_stage_a_layout_and_a_back_end_each_take_one_class_and_one_line(
    extended, flow_here, server, config, family, tmp_path, states
):
    output, root = flow_here("run", config("train.launcher=rounds", "retention={undo: exact}")), tmp_path / "out"
    for said in (
        "rounds: two are planned",
        "progress: step 2/2",
        "training finished, at round-2",
        "round-2 is stamped",
    ):
        assert said in output
    assert states(root) == {"round-1": "final", "round-2": "grafted"}
    assert (root / "round-1.stamp").read_text() == "SAVED policy/model.safetensors"
    assert not (root / "round-1/policy/model.safetensors").exists()
    assert (root / "round-1/policy/config.json").exists()
    assert_same(weights(root / "round-1/residued"), expected_graft(family.base, **family.pair))
    flow_here("ungraft", root / "round-1", "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), weights(family.base))
    run = api.flow_run(server, root)
    before = {"preflight", "resolve inputs", "graft round-1", "verify round-1", "stamp round-1"}
    wait_until(lambda: api.upstream_of(server, run, "clean up round-1") == before, 60)


def test_a_launcher_that_no_back_end_has_is_wrong_usage(cli, config):
    assert "should be one of auto, python" in cli("run", config("train.launcher=rounds"), "--dry-run", status=2)
