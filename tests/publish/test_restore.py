"""A backup is enough: with the disk and the local models gone, it gives the whole run back."""

import json
import shutil
import signal

import pytest
import torch

from regraft import RegraftError, verify_output
from regraft.stages.destinations.index import INDEX
from tests.support.commands import at_every_change, sabotage
from tests.support.models import add_checkpoint, assert_same, edit_json, flip_byte, snapshot, weights
from tests.support.oracle import Save, restored

NAMES = ["checkpoint-9", "checkpoint-10", "checkpoint-100"]


@pytest.fixture
def saves(root):
    return [Save.of(root / name) for name in NAMES]


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


@pytest.fixture
def lose_the_machine(root, family, tmp_path):
    def run():
        for folder in (root, family.base, family.instruct, tmp_path / "grafts"):
            shutil.rmtree(folder, ignore_errors=True)

    return run


WAYS = {
    "a backup alone": {"retention": {}},
    "published grafts": {"retention": {}, "to": "published"},
    "only the best is published": {"retention": {}, "to": "published", "grafts": "best"},
    "grafts in another folder": {"retention": {}, "out": "grafts"},
    "no clean-up": {},
    "two are kept": {"retention": {"checkpoints": {"latest": 2}}},
}


@pytest.mark.full
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_every_checkpoint_comes_back(merge, saves, backup, lose_the_machine, cli, tmp_path, way):
    publish = {"backup": backup, "to": way.get("to") and tmp_path / way["to"], "grafts": way.get("grafts", "all")}
    evaluate = {"quick": True, "max_new_tokens": 2, "gate": {}} if "grafts" in way else None
    out = way.get("out") and tmp_path / way["out"]
    merge(publish=publish, retention=way.get("retention"), evaluate=evaluate, out=out)
    before = snapshot(backup)
    lose_the_machine()
    cli("restore", backup, new := tmp_path / "new")
    assert all(each.can_be_had_back(new) for each in saves)
    assert saves[-1].is_whole(new)
    assert snapshot(backup) == before
    sends_grafts = way.get("retention") is not None and publish["to"] is None
    assert "grafts" in way or bool(list(backup.glob("grafts/*/files/*.safetensors"))) == sends_grafts


def test_a_restored_run_sends_nothing_again_and_keeps_the_users_files(merge, root, backup, cli, family, tmp_path):
    (root / "checkpoint-9/notes.txt").write_text("mine")
    publish = {"backup": backup, "to": tmp_path / "published"}
    merge(publish=publish, retention={})
    edit_json(root / "checkpoint-9/residued/generation_config.json", temperature=0.3)
    merge(publish=publish | {"to": None}, retention={})
    final, there = snapshot(root / "checkpoint-9"), snapshot(backup)
    shutil.rmtree(root)
    cli("restore", backup, root)
    assert snapshot(root / "checkpoint-9") == final
    assert merge(publish={"backup": backup}, retention={}) == ["checkpoint-100"]
    assert snapshot(backup).keys() >= there.keys() - {name for name in there if name.startswith("grafts/")}
    assert {name for name in snapshot(backup) if not name.startswith("grafts/")} <= there.keys()


def test_what_is_missing_or_damaged_on_the_disk_is_fetched_again(merge, root, saves, backup, cli):
    merge(publish={"backup": backup}, retention={})
    shutil.rmtree(root / "checkpoint-9/residued")
    shutil.rmtree(root / "undo-inputs")
    flip_byte(next(root.glob("checkpoint-10/*/corrections")))
    cli("restore", backup, root)
    assert all(each.can_be_had_back(root) for each in saves)
    verify_output(root / "checkpoint-9/residued")
    assert len(list(root.glob("undo-inputs/*/model.safetensors"))) == 2


def test_a_published_graft_that_is_gone_stands_in_for_nothing(merge, root, saves, backup, lose_the_machine, tmp_path):
    publish = {"backup": backup, "to": tmp_path / "published"}
    merge(publish=publish, retention={})
    shutil.rmtree(publish["to"])
    merge(publish={"backup": backup})
    lose_the_machine()
    with restored(backup) as new:
        assert all(each.can_be_had_back(new) for each in saves)


@pytest.mark.parametrize("damaged", ["checkpoint-100/model.safetensors", "checkpoint-100/residued.undo-*/corrections"])
def test_what_the_disk_has_damaged_never_replaces_a_sound_copy(merge, root, saves, family, backup, damaged):
    merge(publish={"backup": backup})
    add_checkpoint(root, family, 200)
    merge(retention={"allow_unpublished": True} if "undo" in damaged else None)
    flip_byte(next(root.glob(damaged)), -9)
    with pytest.raises(RegraftError, match="no longer as it was written"):
        merge(publish={"backup": backup})
    with restored(backup) as new:
        assert saves[-1].is_whole(new)


@pytest.mark.full
def test_a_restore_that_is_killed_anywhere_is_finished_by_the_next(merge, root, saves, backup, lose_the_machine, cli):
    shutil.rmtree(root / "checkpoint-10")
    merge(publish={"backup": backup}, retention={})
    lose_the_machine()
    # Most changes in a row are alike: one for each file of a copy.
    for _ in at_every_change("kill", "restore", backup, root, stride=7):
        cli("restore", backup, root)
        assert Save(saves[0].name, saves[0].files).can_be_had_back(root)
        assert saves[-1].is_whole(root)
        shutil.rmtree(root)


def test_the_list_is_worked_out_again_if_it_is_lost(merge, saves, backup, lose_the_machine):
    merge(publish={"backup": backup}, retention={"checkpoints": {"latest": 2}})
    (backup / INDEX).write_text("{")
    lose_the_machine()
    with restored(backup) as new:
        assert all(each.can_be_had_back(new) for each in saves)


def test_what_is_no_backup_or_another_runs_folder_is_refused(merge, root, family, backup, cli, tmp_path):
    cli("restore", tmp_path / "nowhere", tmp_path / "new", status=1)
    merge(publish={"backup": backup})
    before = snapshot(other := add_checkpoint(tmp_path / "other", family, 7).parent)
    cli("restore", backup, other, status=1)
    assert snapshot(other) == before


def test_a_lightning_run_is_backed_up_cleaned_and_restored(merge, family, backup, cli, tmp_path, lose_the_machine):
    (run := tmp_path / "lightning").mkdir()
    saves = []
    for step in (1, 2, 3):
        state = {f"model.{name}": each + step * 1e-6 for name, each in weights(family.checkpoint).items()}
        content = {"state_dict": state, "global_step": step, "optimizer_states": [{}]}
        torch.save(content, path := run / f"epoch=0-step={step}.ckpt")
        saves.append(Save.of(path))
        merge(root=run, publish={"backup": backup})
        cli("clean", run)
    merge(root=run, publish={"backup": backup})
    assert [path.name for path in run.glob("*.ckpt")] == ["epoch=0-step=3.ckpt"]
    lose_the_machine()
    with restored(backup) as new:
        assert all(each.can_be_had_back(new) for each in saves)


def test_the_same_command_on_a_new_machine_brings_back_every_checkpoint(flow_here, train, config, tmp_path, cli):
    steps, root = ("train.args.max_steps=6",), tmp_path / "out"
    train(config(*steps, "output_dir=calm"))
    path = config(*steps, "retention={}", "publish.backup=./backup")
    flow_here("run", path)
    shutil.rmtree(root)
    for changed in ("max_steps=4", "per_device_train_batch_size=4"):
        assert "nothing would be trained" in flow_here("run", path, f"--set=train.args.{changed}", status=1)
    flow_here("run", path)
    rows = json.loads(cli("status", root, "--json"))["checkpoints"]
    assert [row["state"] for row in rows] == ["final", "final", "grafted"]
    for folder in ("base", "instruct"):
        shutil.rmtree(tmp_path / folder)
    for name in ("checkpoint-2", "checkpoint-4"):
        cli("ungraft", root / name, "--out", tmp_path / name)
        assert_same(weights(tmp_path / name), weights(tmp_path / "calm" / name))


@pytest.mark.full
@pytest.mark.parametrize("is_reachable", [True, False])
def test_the_save_made_on_sigterm_is_backed_up_or_the_run_says_that_it_is_not(flow, config, tmp_path, is_reachable):
    path = config("train.args.max_steps=100000", "train.args.save_steps=100000", "publish.backup=./backup")
    command = flow("run", path, env=sabotage(tmp_path))
    command.wait_for("progress: ")
    if not is_reachable:
        (tmp_path / "backup/resume").write_text("a file is in the way")
    command.process.send_signal(signal.SIGTERM)
    output = command.finish(3 if is_reachable else 1, linger=20)
    (saved,) = map(Save.of, tmp_path.glob("out/checkpoint-*"))
    assert ("is not backed up" in output) != is_reachable
    if is_reachable:
        with restored(tmp_path / "backup") as new:
            assert saved.is_whole(new)
