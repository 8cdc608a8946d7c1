import shutil

import pytest

from benchmarks import users
from benchmarks.faults import DIRECT_FAULTS, FAULTS, DirectRound, Round, play
from regraft.core.storage import locked
from regraft.graft.undo.record import CORRECTIONS
from regraft.run.staging import remove_stale_staging_files
from tests.support.direct import Direct
from tests.support.models import flip_byte, snapshot
from tests.support.oracle import Save
from tests.support.user import Backup


@pytest.mark.full
def test_a_slice_of_the_fault_campaign_loses_nothing(tmp_path, family, server):
    struck, lost = play(Round(tmp_path, family, server, 0), FAULTS)
    assert not lost
    assert struck.total() >= 4


def test_a_slice_of_the_faults_in_one_process_loses_nothing(tmp_path, family):
    with Direct() as product:
        struck, lost = play(DirectRound(tmp_path, family, 0, product), DIRECT_FAULTS)
    assert not lost
    assert struck.total() >= 4


def test_what_a_kill_leaves_beside_the_copies_of_the_inputs_is_removed(merge, root):
    merge(retention={})
    inputs = root / "undo-inputs"
    before, key = snapshot(inputs), next(inputs.iterdir()).name
    (inputs / f".{key}.regraft-lock").touch()
    (inputs / ".another.regraft-new").mkdir()
    with locked(inputs / ".lock", inputs):  # Another process is still copying.
        remove_stale_staging_files(root)
        assert (inputs / ".another.regraft-new").exists()
    (inputs / ".lock").touch()
    merge(retention={})
    assert (list(inputs.glob(".*")), snapshot(inputs)) == ([], before)


def test_a_slice_of_what_users_do_between_runs_loses_nothing(tmp_path):
    counts, losses = users.play([1, 4, 9, 10, 11], users.make_models(tmp_path), steps=8)
    assert not losses
    assert counts["clean-ups"] >= 5
    assert counts["backups"] >= 5


@pytest.mark.full
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(45, id="the folder of --out has lost its .regraft"),
        pytest.param(62, id="a ruined checkpoint replaces a backed-up one"),
    ],
)
def test_a_rare_sequence_of_acts_loses_nothing(tmp_path, seed):
    assert not users.play([seed], users.make_models(tmp_path))[1]


def test_the_oracle_fails_when_weights_cannot_be_had_back(merge, root, family, tmp_path):
    saved, other = Save.of(root / "checkpoint-9"), Save.of(root / "checkpoint-10")
    merge(retention={"undo": "rounded", "checkpoints": {"latest": 2}})
    merge(retention={}, publish={"backup": tmp_path / "backup"})
    assert not saved.can_be_had_back(root)
    assert other.can_be_had_back(root)
    flip_byte(next(root.glob(f"checkpoint-10/*/{CORRECTIONS}")), 20)
    assert not other.can_be_had_back(root)
    backup = Backup(tmp_path / "backup", None, [other], [Save.of(root / "checkpoint-100")])
    assert not backup.losses()
    for folder in (family.instruct, tmp_path / "backup/undo-inputs", tmp_path / "backup/resume"):
        shutil.rmtree(folder)
    assert len(backup.losses()) == 2


@pytest.mark.full
def test_the_oracle_catches_the_released_version(tmp_path):
    _, losses = users.play(range(8), users.make_models(tmp_path / "family"), users.released_source(tmp_path))
    assert {"weights", "the good checkpoint", "weights in the backup"} <= users.kinds_of(losses).keys()
