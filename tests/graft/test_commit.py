import json
import shutil
import signal

import pytest

from regraft import verify_output
from regraft.core import storage
from regraft.core.errors import BusyError, LaterFormatError
from tests.support.commands import at_every_change
from tests.support.models import edit_json, flip_byte, snapshot


@pytest.mark.full
@pytest.mark.parametrize("over_an_older_graft", [False, True])
def test_after_kill_9_the_output_is_complete_or_absent_and_the_next_run_tidies_up(
    family, graft, out, tmp_path, over_an_older_graft
):
    def reset():
        graft(scale=0.5)
        assert not list(tmp_path.glob(".*"))
        if not over_an_older_graft:
            shutil.rmtree(out)

    reset()
    for result in at_every_change("kill", "graft", family.checkpoint, "--out", out, "--residual", family.residual):
        assert result.returncode == -signal.SIGKILL
        if over_an_older_graft or out.exists():
            verify_output(out)
        reset()


def test_a_full_quota_fails_clearly_and_leaves_a_whole_output(family, graft, out, tmp_path):
    graft(scale=0.5)
    for result in at_every_change("EDQUOT", "graft", family.checkpoint, "--out", out, "--residual", family.residual):
        assert result.returncode == 1
        assert "quota is full" in result.stderr
        verify_output(out)
        assert not list(tmp_path.glob(".*"))


def test_where_folders_cannot_be_swapped_an_older_output_is_replaced_or_put_back(graft, out, monkeypatch):
    monkeypatch.setattr(storage, "_exchange", lambda *_: False)
    graft(scale=0.5)
    graft(scale=0.7)
    before = snapshot(out)
    out.rename(storage.hidden_sibling(out, "old"))  # As a kill between the two renames leaves it.
    with storage.owning(out):
        assert snapshot(out) == before
    assert verify_output(out).options.scale == 0.7


def test_two_writers_of_one_output_do_not_meet(graft, out):
    with storage.owning(out), pytest.raises(BusyError):
        graft()


def test_verify_names_any_file_with_one_flipped_bit(graft, out, cli):
    for name in [*graft().files, "regraft.json"]:
        flip_byte(out / name, 40)
        assert name in cli("verify", out, status=1)
        flip_byte(out / name, 40)
    cli("verify", out)


def test_a_manifest_from_a_later_release_asks_for_an_upgrade(graft, out, cli):
    graft()
    assert json.loads((out / "regraft.json").read_text())["format_version"] == 1
    edit_json(out / "regraft.json", format_version=99)
    cli("verify", out, status=1)
    with pytest.raises(LaterFormatError):
        verify_output(out)
