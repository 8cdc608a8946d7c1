"""Ordinary situations in which a clean-up could destroy weights, or the only good resume point."""

import errno
import json
import os
import shutil
import time
from argparse import Namespace
from functools import cache

import pytest
import torch

from regraft import RegraftError, graft_checkpoint, verify_output
from regraft.checkpoints.weights import kernel
from regraft.checkpoints.weights.jit import Jit
from regraft.graft.undo import recording
from regraft.graft.undo.record import records_of
from regraft.run.attempts import Finished
from regraft.run.claim import plan_start
from regraft.run.record import store_entry
from regraft.run.retention import checks
from tests.support.models import MATRIX, add_checkpoint, edit_json, flip_byte, rewrite, snapshot, with_source
from tests.support.oracle import Save

LONG_AGO = 10**18


def test_another_runs_older_checkpoints_in_a_used_root_are_grafted_like_any_other(merge, root, family, states):
    merge(retention={})
    for path in root.glob("[!.]*"):
        shutil.rmtree(path)
    for step in (9, 10, 100):
        for path in add_checkpoint(root, family, step).iterdir():
            os.utime(path, ns=(LONG_AGO + step, LONG_AGO + step))
    saves = [Save.of(folder) for folder in root.glob("checkpoint-*")]
    assert len(merge(retention={})) == 3
    assert list(states(root).values()) == ["final", "final", "grafted"]
    assert all(each.can_be_had_back(root) for each in saves)


@pytest.mark.parametrize("where", ["everywhere", "in one value"])
def test_before_a_diverged_checkpoint_the_last_good_one_stays_and_is_the_one_to_resume(merge, root, tmp_path, where):
    def spoil(tensors):
        for each in tensors.values() if where == "everywhere" else [tensors[MATRIX][7, 3:4]]:
            each.fill_(torch.nan)

    rewrite(root / "checkpoint-100", spoil)
    with pytest.raises(RegraftError, match=r"1 failed(.|\n)*NaN"):
        merge(retention={}, publish={"backup": tmp_path / "backup"})
    assert with_source(root) == [10, 100]
    assert [path.name.partition(".")[0] for path in tmp_path.glob("backup/resume/*")] == ["checkpoint-10"]
    assert plan_start(root, None).resume.name == "checkpoint-10"


def test_a_successor_that_nothing_has_grafted_is_read_before_it_counts(root, cli):
    rewrite(root / "checkpoint-100", lambda tensors: tensors[MATRIX][7, 3:4].fill_(torch.inf))
    assert "holds NaN or infinity" in cli("clean", root, "--set=retention.prune_ungrafted=true")
    assert with_source(root) == [10, 100]


def test_a_trainer_that_starts_again_in_its_old_folder_keeps_its_resume_point(merge, root, family):
    add_checkpoint(root, family, 5)
    merge(retention={})
    assert with_source(root) == [5, 100]


@pytest.mark.parametrize("undo", ["rounded", "none"])
@pytest.mark.parametrize("layout", ["trainer", "weights alone"])
def test_weights_that_were_not_read_stay_are_listed_and_are_never_taken_for_the_model(
    merge, root, family, states, caplog, layout, undo
):
    others = {
        "checkpoint-9": ["model-ema-0.999.safetensors"],
        "checkpoint-10": ["model.fp16.safetensors", "pytorch_model-v2.bin", "pytorch_model.bin"],
    }
    for folder, names in others.items():
        for name in names:
            source = (
                family.residual / "adapter_model.bin" if name.endswith("bin") else family.base / "model.safetensors"
            )
            shutil.copyfile(source, root / folder / name)
    for path in root.glob("*/*"):
        if layout != "trainer" and path.name.startswith(("train", "optim", "sched", "rng")):
            path.unlink()
        else:
            os.utime(path, ns=(LONG_AGO, LONG_AGO))
    caplog.set_level("INFO")
    merge(retention={"undo": undo})
    assert merge(retention={"undo": undo}) == []
    assert list(states(root).values()) == ["final", "final", "grafted"]
    assert all((root / folder / name).exists() and name in caplog.text for folder in others for name in others[folder])


def test_weights_under_a_name_of_the_loops_own_stay_since_the_file_may_hold_more(merge, root, states):
    (root / "checkpoint-9/model.safetensors").rename(root / "checkpoint-9/mine.safetensors")
    before = snapshot(root / "checkpoint-9")
    merge(retention={})
    assert before.keys() - snapshot(root / "checkpoint-9").keys() == {"optimizer.pt"}
    assert states(root)["checkpoint-9"] == "grafted"


@pytest.mark.parametrize("end", ["its final model", "we saw it exit", "it never loads its best"])
def test_the_trainers_best_stays_after_the_last_save_until_it_has_been_loaded(merge, root, family, end):
    edit_json(root / "checkpoint-100/trainer_state.json", max_steps=100, best_model_checkpoint="out/checkpoint-9")
    torch.save(Namespace(load_best_model_at_end=True), root / "checkpoint-100/training_args.bin")
    merge(retention={})
    assert with_source(root) == [9, 100]
    if end == "its final model":
        shutil.copyfile(family.checkpoint / "model.safetensors", root / "model.safetensors")
    elif end == "we saw it exit":
        store_entry(root, "checkpoint-100", Finished(settings=["key"], time_ns=time.time_ns()))
    else:
        torch.save(Namespace(load_best_model_at_end=False), root / "checkpoint-100/training_args.bin")
    merge(retention={})
    assert with_source(root) == [100]


@pytest.mark.parametrize(
    ("link", "target"),
    [("checkpoint-best", "checkpoint-9"), ("picks/mine.safetensors", "../checkpoint-9/model.safetensors")],
)
def test_a_checkpoint_that_a_link_names_stays(merge, root, cli, link, target):
    (root / link).parent.mkdir(exist_ok=True)
    (root / link).symlink_to(target)
    merge(retention={})
    assert with_source(root) == [9, 100]
    assert f"{link} links to it" in cli("status", root)


def test_a_scale_far_from_1_is_warned_of_and_an_allowed_swapped_pair_holds_clean_up(root, family, cli, tmp_path):
    assert (
        "far from 1"
        in graft_checkpoint(family.checkpoint, tmp_path / "out", **family.pair, scale=80).report.warnings[0]
    )
    folder = root / "checkpoint-9"
    swapped = "--base", family.instruct, "--instruct", family.base, "--allow-unrelated"
    assert "swapped" in cli("graft", folder, "--out", folder / "residued", *swapped)
    graft_checkpoint(root / "checkpoint-100", root / "checkpoint-100/residued", **family.pair)
    assert "allow_lossy" in cli("clean", root)
    assert with_source(root) == [9, 10, 100]


@pytest.mark.parametrize("undo", ["exact", "none"])
def test_a_kernel_that_is_wrong_in_the_graft_and_at_clean_up_deletes_nothing(root, family, cli, monkeypatch, undo):
    graft_checkpoint(root / "checkpoint-100", root / "checkpoint-100/residued", **family.pair)
    right = kernel._arithmetic
    monkeypatch.setattr(kernel, "_arithmetic", lambda *arguments: right(*arguments).replace("fadd", "fsub"))
    monkeypatch.setattr(kernel, "shared_jit", cache(Jit))  # The shared compiler holds the right kernel already.
    graft_checkpoint(root / "checkpoint-9", root / "checkpoint-9/residued", **family.pair)
    assert "is not what grafting checkpoint-9 gives" in cli("clean", root, f"--set=retention.undo={undo}", status=1)
    assert with_source(root) == [9, 10, 100]


def test_a_graft_that_was_never_read_back_is_read_back_before_it_counts(merge, root, family, cli):
    for folder in list(root.iterdir()):
        graft_checkpoint(folder, folder / "residued", **family.pair)
    flip_byte(root / "checkpoint-100/residued/model.safetensors")
    assert "has not been read back" in cli("status", root)
    assert merge() == ["checkpoint-100"]
    verify_output(root / "checkpoint-100/residued")
    assert all(each["read_back"] for each in json.loads(cli("status", root, "--json"))["checkpoints"])


def test_a_graft_of_a_later_release_is_refused_and_left_as_it_is(merge, root):
    merge()
    edit_json(root / "checkpoint-9/residued/regraft.json", format_version=99)
    before = snapshot(root / "checkpoint-9")
    with pytest.raises(RegraftError, match=r"1 failed(.|\n)*Upgrade"):
        merge(retention={}, skip_done=False, redo_final=True)
    assert snapshot(root / "checkpoint-9") == before


def test_an_edit_in_a_graft_is_kept_and_named(merge, root, family, states, cli, caplog):
    merge(retention={})
    edits = [root / name / "residued/generation_config.json" for name in ("checkpoint-9", "checkpoint-100")]
    for path in edits:
        edit_json(path, temperature=0.3)
    content = edits[0].read_bytes()
    assert "generation_config.json: was edited" in cli("verify", edits[0].parent, status=1)
    assert merge(retention={}) == ["checkpoint-100"]
    assert "checkpoint-9: generation_config.json in its graft was edited" in caplog.text
    assert "generation_config.json was edited, and is kept in" in caplog.text
    assert states(root)["checkpoint-9"] == "final"
    assert (root / "checkpoint-100/residued.edited-1/generation_config.json").read_bytes() == content
    cli("clean", root, "--set=retention={grafts: {latest: 1}, prune_final_grafts: true}")
    assert list(snapshot(root / "checkpoint-9").values()) == [content]


def test_pruning_a_graft_ends_its_undo_and_the_dry_run_says_so(merge, root, cli):
    merge(retention={})
    pruning = "--set=retention={grafts: {latest: 2}, prune_final_grafts: true}"
    assert cli("clean", root, "--dry-run", pruning).count("which ends its undo") == 1
    spare = shutil.copytree(root / "checkpoint-9", root.parent / "spare")
    cli("clean", root, pruning)
    assert not (root / "checkpoint-9").exists()
    shutil.copytree(spare, root / "checkpoint-9")
    cli("clean", root)
    assert snapshot(root / "checkpoint-9") == snapshot(spare)


def test_a_graft_of_an_earlier_save_stays_even_with_no_mark_or_record_but_a_copy_leaves_none(merge, root, family):
    merge(retention={"undo": "none"})
    shutil.rmtree(root / ".regraft")
    before, draft = snapshot(root / "checkpoint-9/residued"), add_checkpoint(root.parent / "draft", family, 9)
    rewrite(draft, lambda tensors: tensors[MATRIX].mul_(1.1))
    shutil.copytree(draft, root / "checkpoint-9", dirs_exist_ok=True)
    os.utime(root / "checkpoint-100/model.safetensors")
    assert len(merge()) == 2
    assert [snapshot(path) for path in root.glob("*/residued.old-*")] == [before]


@pytest.mark.parametrize("harm", ["no graft", "another graft", "no record", "a flipped bit", "a new file"])
def test_an_interrupted_deletion_is_finished_only_while_what_earned_it_holds(root, family, cli, monkeypatch, harm):
    folder, unlink = root / "checkpoint-9", os.unlink
    graft_checkpoint(root / "checkpoint-100", root / "checkpoint-100/residued", **family.pair)
    graft_checkpoint(folder, folder / "residued", **family.pair)

    def fail_at_the_weights(path, **options):
        if str(path).endswith("model.safetensors"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", fail_at_the_weights)
        cli("clean", root, status=1)
    (record,) = records_of(folder / "residued")
    if harm.endswith("graft"):
        shutil.rmtree(folder / "residued")
    if harm == "another graft":
        graft_checkpoint(root / "checkpoint-10", folder / "residued", **family.pair)
    elif harm == "no record":
        shutil.rmtree(record)
    elif harm == "a flipped bit":
        flip_byte(record / "corrections", 20)
    elif harm == "a new file":
        os.utime(folder / "model.safetensors")
    before = snapshot(folder)
    cli("clean", root, status=int(harm == "a flipped bit"))
    assert snapshot(folder) == before


@pytest.fixture
def full_disk(merge, root, monkeypatch):
    """No record can be written beside an optimizer."""
    merge()
    write = recording.copy_synced

    def copy_synced(content, path):
        if (path.parents[2] / "optimizer.pt").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(content, path)

    monkeypatch.setattr(recording, "copy_synced", copy_synced)
    monkeypatch.setattr(checks, "free_bytes", lambda _: 0)


def test_on_a_full_disk_only_an_optimizer_that_is_large_enough_makes_room(full_disk, root, cli):
    torch.save(torch.zeros(100_000), root / "checkpoint-9/optimizer.pt")
    saved, too_small = Save.of(root / "checkpoint-9"), snapshot(root / "checkpoint-10")
    assert "the disk is full" in cli("clean", root, status=1)
    assert with_source(root) == [10, 100]
    assert saved.can_be_had_back(root)
    assert snapshot(root / "checkpoint-10") == too_small


def test_on_a_full_disk_nothing_goes_for_a_graft_that_fails_its_read_back(full_disk, root, cli):
    torch.save(torch.zeros(100_000), root / "checkpoint-9/optimizer.pt")
    flip_byte(root / "checkpoint-9/residued/model.safetensors")
    before = snapshot(root)
    cli("clean", root, status=1)
    assert snapshot(root) == before
