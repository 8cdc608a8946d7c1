"""A trainer's `save_total_limit` deletes whole checkpoint folders, so no graft is put into them while it may go on."""

import os
import shutil
import time

import pytest
import torch
from transformers import TrainingArguments

from regraft.core.errors import InputError
from tests.support.models import add_checkpoint, edit_json, snapshot

NAMES = ["checkpoint-9", "checkpoint-10", "checkpoint-100"]
BRIEF = {"poll_seconds": 0.05, "idle_limit_seconds": 0.2}


def set_limit(checkpoint, limit):
    arguments = TrainingArguments(str(checkpoint.parent), save_total_limit=limit, use_cpu=True)
    torch.save(arguments, checkpoint / "training_args.bin")


@pytest.fixture(autouse=True)
def rotating(root):
    set_limit(root / "checkpoint-100", 3)


@pytest.mark.parametrize("mode", ["once", "watch", "scheduled"])
def test_a_merge_into_its_folders_is_refused(merge, root, mode):
    before = snapshot(root)
    with pytest.raises(InputError, match=r"save_total_limit=3.*--out DIR"):
        merge(mode, retention={})
    assert snapshot(root) == before


def test_with_out_there_is_nothing_to_refuse_or_to_warn_of(merge, root, family, tmp_path, caplog):
    assert merge("watch", out=str(tmp_path / "grafts"), **BRIEF) == NAMES
    add_checkpoint(root, family, 200)  # It does not record its trainer's settings.
    assert merge("watch", root=tmp_path / "grafts", **BRIEF) == ["checkpoint-200"]
    assert "save_total_limit" not in caplog.text


def test_the_merge_works_once_the_trainer_has_saved_without_the_limit(merge, root, family):
    set_limit(add_checkpoint(root, family, 200), None)
    assert merge() == [*NAMES, "checkpoint-200"]


@pytest.mark.parametrize("ending", ["its last step", "its final model", "long ago"])
def test_a_trainer_that_has_ended_is_no_obstacle(merge, root, family, ending):
    if ending == "its last step":
        edit_json(root / "checkpoint-100/trainer_state.json", max_steps=100)
    elif ending == "its final model":
        shutil.copyfile(family.checkpoint / "model.safetensors", root / "model.safetensors")
    else:
        for path in root.glob("*/*"):
            os.utime(path, (time.time() - 3600,) * 2)
    assert merge() == NAMES


def test_grafts_that_are_already_there_are_no_failure(merge, root, states):
    time.sleep(0.01)
    assert merge(idle_limit_seconds=0.001) == NAMES
    assert merge() == merge("scheduled") == []
    assert {*states(root).values()} == {"grafted"}


def test_beside_the_users_script_grafts_wait_for_its_end_and_the_backup_does_not(flow_here, config, family, tmp_path):
    for step in (1, 2):
        set_limit(add_checkpoint(tmp_path / "saves", family, step, max_steps=2), 5)
    (tmp_path / "train.py").write_text(
        "import glob, os, shutil, time\n"
        "shutil.copytree('saves/checkpoint-1', 'out/checkpoint-1', copy_function=shutil.copyfile)\n"
        "while not glob.glob('backup/**/*optimizer*', recursive=True): time.sleep(0.1)\n"
        "time.sleep(1)\n"
        "assert not os.path.exists('out/checkpoint-1/residued')\n"
        "shutil.copytree('saves/checkpoint-2', 'out/checkpoint-2', copy_function=shutil.copyfile)\n"
    )
    settings = ["train.script=train.py", "train.retries=0", "train.stall_seconds=60", "merge.poll_seconds=0.1"]
    assert "merge.out" in flow_here("run", config(*settings, f"publish.backup={tmp_path}/backup"))
    assert len(list(tmp_path.glob("out/checkpoint-*/residued"))) == 2
