import pytest

from benchmarks import users
from benchmarks.faults import DIRECT_FAULTS, FAULTS, DirectRound, Round, play
from regraft.graft.undo.record import CORRECTIONS
from tests.support.direct import Direct
from tests.support.models import flip_byte
from tests.support.oracle import Save


def test_a_slice_of_the_fault_campaign_loses_nothing(tmp_path, family, server):
    struck, lost = play(Round(tmp_path, family, server, 0), FAULTS)
    assert not lost
    assert struck.total() >= 4


def test_a_slice_of_the_faults_in_one_process_loses_nothing(tmp_path, family):
    with Direct() as product:
        struck, lost = play(DirectRound(tmp_path, family, 0, product), DIRECT_FAULTS)
    assert not lost
    assert struck.total() >= 4


def test_a_slice_of_what_users_do_between_runs_loses_nothing(tmp_path):
    counts, losses = users.play(range(3), users.make_models(tmp_path))
    assert not losses
    assert counts["clean-ups"] >= 5


def test_the_oracle_fails_when_weights_cannot_be_had_back(merge, root):
    saved = Save.of(root / "checkpoint-9")
    merge(retention={})
    assert saved.can_be_had_back(root)
    assert not Save(saved.name, saved.files, may_be_rounded=False).can_be_had_back(root)
    flip_byte(next(root.glob(f"checkpoint-9/*/{CORRECTIONS}")), 20)
    assert not saved.can_be_had_back(root)


@pytest.mark.full
def test_the_oracle_catches_the_first_release(tmp_path):
    _, losses = users.play(range(6), users.make_models(tmp_path / "family"), users.released_source(tmp_path))
    assert {"weights", "the resume point"} <= users.kinds_of(losses).keys()
