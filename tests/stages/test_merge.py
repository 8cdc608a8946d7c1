import errno
import os
import shutil
import threading
import time

import pytest

from regraft import RegraftError, verify_output
from regraft.core.errors import InputError, TransientError, UnfinishedError
from regraft.run.locks import lock_in
from regraft.tasks.scheduler import scanning
from tests.support.commands import wait_until
from tests.support.models import (
    MATRIX,
    add_checkpoint,
    assert_same,
    build,
    expected_graft,
    flip_byte,
    rewrite,
    save,
    snapshot,
    weights,
)

ALL = ["checkpoint-9", "checkpoint-10", "checkpoint-100"]
QUICK_WATCH = {"mode": "watch", "poll_seconds": 0.05, "idle_limit_seconds": 1.5}


def old_scripts_output(checkpoint, family):
    folder = shutil.copytree(family.instruct, checkpoint / "residued")
    (folder / "merge.log").write_text("done")
    return folder


def remove_source(checkpoint):
    for path in checkpoint.iterdir():
        if path.is_file():
            path.unlink()


def test_checkpoints_are_grafted_in_natural_order_once_and_nothing_is_deleted(merge, root, family):
    before = snapshot(root)
    assert merge() == ALL
    assert before.items() <= snapshot(root).items()
    for name in ALL:
        assert_same(weights(root / name / "residued"), expected_graft(root / name, **family.pair))
    assert merge() == []
    assert merge(skip_done=False) == ALL


def test_done_means_todays_inputs_and_settings_and_whole_files(merge, root, family):
    merge()
    rewrite(root / "checkpoint-9", lambda t: t[MATRIX].add_(1e-4))
    (root / "checkpoint-10/residued/model.safetensors").write_bytes(b"")
    assert merge() == ALL[:2]
    assert merge(graft={"scale": 0.5}) == ALL
    rewrite(family.instruct, lambda t: t[MATRIX].add_(1e-4))
    assert merge(graft={"scale": 0.5}) == ALL


def test_a_final_graft_is_never_replaced(merge, root):
    merge(retention={})
    before = snapshot(root / "checkpoint-9")
    assert merge(graft={"scale": 0.5}, skip_done=False) == ["checkpoint-100"]
    assert snapshot(root / "checkpoint-9") == before


def test_a_permanent_error_is_not_tried_again_until_its_inputs_change(merge, root, family):
    save(build(hidden_size=64), root / "checkpoint-9")
    tried = []
    for _ in range(2):
        with pytest.raises(RegraftError, match="another model size"):
            merge(before_graft=lambda checkpoint: tried.append(checkpoint.name))
    assert tried == ALL
    shutil.copytree(family.checkpoint, root / "checkpoint-9", dirs_exist_ok=True)
    assert merge() == ["checkpoint-9"]


def test_the_old_scripts_outputs_are_never_lost(merge, root, family, states):
    add_checkpoint(root, family, 5)
    outputs = {name: old_scripts_output(root / name, family) for name in ("checkpoint-5", *ALL[:2])}
    remove_source(root / "checkpoint-5")
    remove_source(root / "checkpoint-9")
    (outputs["checkpoint-5"] / "model.safetensors").write_bytes(b"cut short")
    before = {name: snapshot(folder) for name, folder in outputs.items()}
    with pytest.raises(RegraftError, match="1 failed"):
        merge(retention={})
    assert list(states(root).values()) == ["damaged", "legacy", "final", "grafted"]
    outputs["checkpoint-10"] = root / "checkpoint-10/residued.old-1"
    assert {name: snapshot(folder) for name, folder in outputs.items()} == before


@pytest.mark.parametrize("flaw", ["no state", "half a state", "marked", "short weights"])
def test_an_incomplete_newest_checkpoint_is_left_alone_and_the_run_is_unfinished(merge, root, flaw):
    newest = root / "checkpoint-100"
    {
        "no state": lambda: (newest / "trainer_state.json").unlink(),
        "half a state": lambda: (newest / "trainer_state.json").write_text('{"global_st'),
        "marked": lambda: (newest / "checkpoint-is-incomplete.txt").touch(),
        "short weights": lambda: (newest / "model.safetensors").write_bytes(b"0" * 20),
    }[flaw]()
    before = snapshot(newest)
    with pytest.raises(UnfinishedError, match="checkpoint-100 is incomplete"):
        merge(retention={})
    assert snapshot(newest) == before
    assert (root / "checkpoint-10/optimizer.pt").exists()
    assert merge("scheduled") == []


def test_no_checkpoints_is_an_error_unless_scheduled(merge, root):
    for name in ALL:
        shutil.rmtree(root / name)
    with pytest.raises(InputError, match="holds no checkpoint"):
        merge()
    assert merge("scheduled") == []


def test_a_watch_grafts_a_checkpoint_only_once_it_is_complete_and_warns_of_rotation(merge, root, caplog):
    state = root / "checkpoint-100/trainer_state.json"
    text, seen_early = state.read_text(), []
    state.unlink()

    def finish_saving():
        wait_until((root / "checkpoint-10/residued").exists)
        time.sleep(0.3)
        seen_early.append((root / "checkpoint-100/residued").exists())
        state.write_text(text)

    threading.Thread(target=finish_saving).start()
    assert merge(**QUICK_WATCH) == ALL
    assert seen_early == [False]
    assert "save_total_limit" in caplog.text


def test_stable_seconds_holds_a_checkpoint_that_just_changed(merge, root):
    ages = []
    (root / "checkpoint-9/scheduler.pt").touch()
    merge(stable_seconds=0.7, before_graft=lambda each: ages.append(time.time() - each.reload().last_change))
    assert len(ages) == 3
    assert min(ages) >= 0.7


def test_in_a_watch_a_checkpoint_that_waits_to_be_retried_delays_no_other(merge):
    faults = [TransientError("disk full")]

    def fail_once(checkpoint):
        if faults:
            raise faults.pop()

    merged = merge(**QUICK_WATCH, retry_cooldown_seconds=60, before_graft=fail_once)
    assert merged == [*ALL[1:], ALL[0]]


def test_a_checkpoint_that_vanishes_is_a_failure_that_stops_no_other(merge, root):
    with pytest.raises(RegraftError, match=r"checkpoint-9.*vanished"):
        merge(before_graft=lambda each: each.step == 9 and shutil.rmtree(each.path))
    verify_output(root / "checkpoint-100/residued")


def test_a_checkpoint_that_another_process_holds_is_waited_for(merge, root):
    def hold():
        with lock_in(root, "checkpoint-9", root):
            held.set()
            wait_until((root / "checkpoint-100/residued").exists)

    held = threading.Event()
    threading.Thread(target=hold).start()
    held.wait()
    assert merge() == [*ALL[1:], ALL[0]]


def test_a_graft_that_rots_before_clean_up_is_made_again_first(merge, root, family):
    merge()
    expected = expected_graft(root / "checkpoint-9", **family.pair)
    flip_byte(root / "checkpoint-9/residued/model.safetensors")
    assert merge(retention={}) == ["checkpoint-9"]
    assert_same(weights(root / "checkpoint-9/residued"), expected)
    assert not (root / "checkpoint-9/model.safetensors").exists()


def test_an_unreadable_checkpoint_fails_alone(merge, root, states, monkeypatch):
    def denied(function):
        def call(path=".", *rest, **options):
            if f"{path}/".startswith(f"{root}/checkpoint-10/") and (
                function is not stat or path != root / "checkpoint-10"
            ):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return function(path, *rest, **options)

        return call

    before, stat = snapshot(root / "checkpoint-10"), os.stat
    with monkeypatch.context() as patch:  # No mode would keep a superuser out.
        for name in ("stat", "scandir", "listdir"):
            patch.setattr(os, name, denied(getattr(os, name)))
        with pytest.raises(RegraftError, match=r"1 failed(.|\n)*checkpoint-10: Permission denied"):
            merge(retention={})
        assert list(states(root).values()) == ["final", "unreadable", "grafted"]
    assert snapshot(root / "checkpoint-10") == before
    assert merge() == ["checkpoint-10"]


def test_a_watch_on_a_folder_that_is_not_there_says_what_it_waits_for(merge, tmp_path, caplog):
    caplog.set_level("INFO")
    assert merge("watch", root=tmp_path / "rnu", idle_limit_seconds=0.2) == []
    assert f"waiting for {tmp_path}/rnu, which is not there" in caplog.text
    assert "no checkpoint appeared" in caplog.text
    assert not (tmp_path / "rnu").exists()


@pytest.mark.parametrize("sign", ["an argument", "its config"])
def test_a_watch_outlasts_its_idle_limit_while_the_trainer_lives(merge, root, family, start, tmp_path, caplog, sign):
    caplog.set_level("INFO")
    (tmp_path / "train.yaml").write_text("output_dir: run")
    sleep = "import os, time; os.fork() and os._exit(0); print('up', flush=True); time.sleep(600)"  # Not our child.
    trainer = start(
        "python", "-c", sleep, f"--output_dir={root}" if sign == "an argument" else "train.yaml", cwd=tmp_path
    )
    wait_until(lambda: "up" in trainer.output and trainer.process.poll() is not None)

    def save_late():
        wait_until(lambda: "the trainer is alive" in caplog.text)
        add_checkpoint(tmp_path, family, 200).rename(root / "checkpoint-200")
        wait_until((root / "checkpoint-200/residued").exists)
        trainer.kill_all()

    threading.Thread(target=save_late, daemon=True).start()
    assert merge("watch", poll_seconds=0.05, idle_limit_seconds=0.3) == [*ALL, "checkpoint-200"]


def test_among_many_checkpoints_a_graft_costs_no_scan_of_the_others(merge, root, family, monkeypatch):
    for step in range(101, 111):
        add_checkpoint(root, family, step)
    scans, scan = [], scanning.scan
    monkeypatch.setattr(scanning, "_SECONDS_A_CHECKPOINT", 1000)
    monkeypatch.setattr(scanning, "scan", lambda *arguments: scans.append(1) or scan(*arguments))
    assert len(merge()) == 13
    assert len(scans) == 2
    merge(retention={})
    assert [path.parent.name for path in root.glob("*/optimizer.pt")] == ["checkpoint-110"]
