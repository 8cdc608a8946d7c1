"""A copy counts only while it is there, and no run takes another's."""

import json
import shutil

import pytest
import torch

from regraft import RegraftError, verify_output
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.stages.backup import sending as backup
from regraft.stages.destinations.owner import OWNER, Sender
from regraft.stages.destinations.settings import PublishSettings
from tests.support.models import MATRIX, add_checkpoint, edit_json, rewrite, snapshot, weights
from tests.support.oracle import are_same


@pytest.fixture
def publish(tmp_path):
    return {"to": tmp_path / "published", "backup": tmp_path / "backup"}


def copies(tmp_path):
    return sorted(path.name.partition(".")[0] for path in tmp_path.glob("backup/resume/*"))


def test_a_destination_that_was_emptied_gets_everything_again(merge, publish, tmp_path):
    merge(publish=publish, retention={})
    before = {name: snapshot(folder).keys() for name, folder in publish.items()}
    for folder in publish.values():
        shutil.rmtree(folder)
    merge(publish=publish)
    assert {name: snapshot(folder).keys() for name, folder in publish.items()} == before
    verify_output(tmp_path / "published/checkpoint-9")


@pytest.mark.parametrize("copy", ["published/checkpoint-9", "backup/resume/*/files"])
def test_a_copy_that_is_gone_justifies_no_deletion(merge, root, publish, tmp_path, cli, copy):
    merge(publish=publish)
    next(tmp_path.glob(f"{copy}/model.safetensors")).unlink()
    assert "is no longer whole" in cli("clean", root)
    assert (root / "checkpoint-9/model.safetensors").exists()


def test_the_backup_and_a_published_graft_give_a_checkpoint_back_with_the_disk_gone(
    merge, root, family, publish, tmp_path, cli
):
    saved = weights(root / "checkpoint-9")
    merge(publish=publish, retention={})
    for folder in (root, family.base, family.instruct):
        shutil.rmtree(folder)
    ours, other = (next(tmp_path.glob(f"backup/undo/{name}/*/files")) for name in ("checkpoint-9", "checkpoint-10"))
    command = ("ungraft", tmp_path / "published/checkpoint-9", "--out", tmp_path / "back", "--record")
    assert "another graft" in cli(*command, other, status=1)
    cli(*command, ours)
    assert are_same(weights(tmp_path / "back"), saved)


@pytest.mark.parametrize("knows_its_root", [True, False])
def test_a_fork_is_refused_the_originals_backup_and_a_moved_run_is_not(merge, root, family, tmp_path, knows_its_root):
    publish, owner = {"backup": tmp_path / "backup"}, tmp_path / "backup" / OWNER
    merge(publish=publish)
    if not knows_its_root:  # As the first release wrote it.
        owner.write_text(
            json.dumps({key: each for key, each in json.loads(owner.read_text()).items() if key != "root"})
        )
    before, fork = snapshot(tmp_path / "backup"), shutil.copytree(root, tmp_path / "fork")
    add_checkpoint(fork, family, 200)
    with pytest.raises(RegraftError, match=f"is the backup of {root}, of which {fork} is a copy"):
        merge(publish=publish, root=fork)
    assert snapshot(tmp_path / "backup") == before
    root.rename(tmp_path / "retired")
    merge(publish=publish, root=fork)
    assert copies(tmp_path) == ["checkpoint-200"]


def test_a_diverged_checkpoint_that_is_in_the_backup_already_gives_way(merge, root, tmp_path, monkeypatch):
    rewrite(root / "checkpoint-100", lambda tensors: tensors[MATRIX][7, 3:4].fill_(torch.nan))
    with monkeypatch.context() as patch:  # As the first release did.
        patch.setattr(backup, "prove_finite", lambda *_: True)
        backup.back_up(Sender(root, PublishSettings(backup=tmp_path / "backup")), find_checkpoints(root)[-1])
    with pytest.raises(RegraftError, match="1 failed"):
        merge(publish={"backup": tmp_path / "backup"})
    assert copies(tmp_path) == ["checkpoint-10"]


def test_an_edited_final_graft_is_not_published_and_is_not_taken_for_damaged(merge, root, publish, states):
    merge(retention={})
    edit_json(root / "checkpoint-9/residued/generation_config.json", temperature=0.3)
    with pytest.raises(RegraftError, match=r"1 failed(.|\n)*was edited"):
        merge(publish=publish)
    assert states(root)["checkpoint-9"] == "final"
    merge(publish=publish, redo_final=True)
    verify_output(publish["to"] / "checkpoint-9")
