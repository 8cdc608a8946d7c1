import shutil

import pytest

from regraft import RegraftError, graft_checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints, resume_point
from regraft.core.keys import literal_key
from regraft.flows.config import load_run_config
from regraft.flows.stages import STAGES
from regraft.run.keeping import Stages
from regraft.stages.backup import restoring
from regraft.stages.backup import sending as backup
from regraft.stages.destinations import file_stores
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.receipts import expect
from regraft.stages.destinations.settings import PublishSettings
from regraft.train.launch.backends import run_fingerprint
from tests.support.commands import REPOSITORY, sabotage
from tests.support.models import add_checkpoint, assert_same, flip_byte, snapshot, weights
from tests.support.oracle import Save, restored


@pytest.fixture
def sender(root, tmp_path):
    expect(root, backup=literal_key(str(tmp_path / "backup")))
    return Sender(root, PublishSettings(backup=tmp_path / "backup"), {"model.base": "b"})


def back_up(sender):
    return backup.back_up(sender, resume_point(find_checkpoints(sender.root)))


def copies(folder):
    return sorted(path.parent.name.partition(".")[0] for path in folder.glob("backup/resume/*/regraft-copy.json"))


@pytest.mark.full
def test_a_run_that_is_killed_and_wiped_ends_with_the_same_weights(
    flow, flow_here, train, config, family, tmp_path, cli
):
    steps, root = ("train.args.max_steps=8", "train.args.save_steps=4"), tmp_path / "out"
    train(config(*steps, "output_dir=calm"))
    path = config(*steps, "retention={}", "publish={to: ./published, backup: ./backup}")
    command = flow("run", path, env=sabotage(tmp_path, hang_in_step=6))
    command.wait_for("checkpoint-4 is backed up")
    command.kill_all()
    shutil.rmtree(root)

    other = cli("preflight", path, "--set", "train.args.learning_rate=0.1", status=1)
    assert "holds another run (train.args.learning_rate 0.0001, not 0.1)" in other
    assert "resuming from checkpoint-4" in flow_here("run", path)
    assert_same(weights(root / "checkpoint-8"), weights(tmp_path / "calm/checkpoint-8"))
    assert copies(tmp_path) == ["checkpoint-8"]
    assert sorted(each.name for each in tmp_path.glob("published/checkpoint*")) == ["checkpoint-4", "checkpoint-8"]
    assert "--restart would set aside" in cli("preflight", path, "--restart", status=1)


def test_the_older_copy_goes_only_once_the_newer_is_verified(sender, root, family, tmp_path, monkeypatch):
    back_up(sender)
    older = snapshot(tmp_path / "backup")
    add_checkpoint(root, family, 200)
    with monkeypatch.context() as patch:
        patch.setattr(file_stores, "drop_from_cache", lambda path: path.name == "optimizer.pt" and flip_byte(path))
        with pytest.raises(RegraftError, match=r"optimizer\.pt came back changed"):
            back_up(sender)
    assert older.items() <= snapshot(tmp_path / "backup").items()
    assert copies(tmp_path) == ["checkpoint-100"]
    back_up(sender)
    assert copies(tmp_path) == ["checkpoint-100", "checkpoint-200"]  # The older one holds the only copy of its weights.
    backup.back_up_weights(sender, "checkpoint-100", None, Stages(STAGES, [sender.settings]), "exact")
    assert [path.name.partition(".")[0] for path in (tmp_path / "backup/resume").iterdir()] == ["checkpoint-200"]


def test_a_new_graft_replaces_the_backups_only_together_with_its_undo_record(merge, root, tmp_path, monkeypatch):
    def only_grafts(store, folder, *rest, **about):
        if folder.startswith("undo/"):
            raise RegraftError("the link is down")
        return send_copy(store, folder, *rest, **about)

    saved, send_copy = Save.of(root / "checkpoint-9"), backup.send_copy
    settings = {"retention": {}, "publish": {"backup": tmp_path / "backup"}}
    merge(**settings)
    monkeypatch.setattr(backup, "send_copy", only_grafts)
    with pytest.raises(RegraftError, match="the link is down"):
        merge(**settings, graft={"scale": 0.5}, redo_final=True)
    with restored(tmp_path / "backup") as elsewhere:
        assert saved.can_be_had_back(elsewhere)


def test_a_failing_backup_holds_every_checkpoint_since_the_last_copy(merge, root, tmp_path):
    (tmp_path / "backup").write_text("a file is in the way")
    before = snapshot(root)
    with pytest.raises(RegraftError, match="the backup"):
        merge("scheduled", publish={"backup": tmp_path / "backup"}, retention={})  # Which checks no destination first.
    assert before.items() <= snapshot(root).items()


def test_a_restore_brings_back_every_file_and_its_time_or_nothing(sender, root, tmp_path):
    (root / "checkpoint-100/my state").mkdir()
    (root / "checkpoint-100/my state/empty").touch()
    before = snapshot(root / "checkpoint-100")
    (root / "checkpoint-100/my state").rename(tmp_path / "another disk")
    (root / "checkpoint-100/my state").symlink_to(tmp_path / "another disk")
    folder = back_up(sender)
    time = (root / "checkpoint-100/optimizer.pt").stat().st_mtime_ns
    shutil.rmtree(root)
    damaged = tmp_path / folder / "files/scheduler.pt"
    flip_byte(damaged)
    with pytest.raises(RegraftError, match=r"scheduler\.pt: is missing, or does not match"):
        restoring.restore(sender)
    assert not find_checkpoints(root)
    flip_byte(damaged)
    (tmp_path / folder / "files/optimizer.pt").unlink()  # It has arrived already, and is not asked for again.
    assert restoring.restore(sender) == "checkpoint-100"
    assert snapshot(root / "checkpoint-100") == before
    assert (root / "checkpoint-100/optimizer.pt").stat().st_mtime_ns == time
    assert restoring.restore(sender) is None


def test_a_disk_that_is_behind_takes_the_backup_and_never_replaces_it(sender, root, tmp_path):
    back_up(sender)
    (root / "checkpoint-100/optimizer.pt").unlink()
    back_up(sender)
    backup.back_up_weights(sender, "checkpoint-100", None, Stages(STAGES, [sender.settings]), "exact")
    assert copies(tmp_path) == ["checkpoint-10", "checkpoint-100"]
    assert restoring.restore(sender) == "checkpoint-100"
    assert resume_point(find_checkpoints(root)).name == "checkpoint-100"
    assert list(root.glob("set-aside/*/checkpoint-100/model.safetensors"))


def test_a_run_is_known_by_its_models_data_and_settings_not_by_its_machine(config, family, tmp_path):
    def fingerprint(*assignments):
        return run_fingerprint(load_run_config(config(*assignments)).job())

    first = fingerprint()
    shutil.copytree(family.base, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    assert first == fingerprint(
        "model.base=elsewhere", "output_dir=other", "train.args.max_steps=9", "train.processes=2"
    )
    assert first != fingerprint("model.base=instruct")
    assert first != fingerprint("train.args.seed=1")
    (tmp_path / "corpus.jsonl").write_text('{"text": "other"}')
    assert first != fingerprint()


def test_preflight_lets_a_disk_with_nothing_resumable_be_restored(cli, config, root, tmp_path):
    path = config("output_dir=run", "publish.backup=./backup")
    back_up(Sender(root, load_run_config(path).publish))
    for optimizer in root.glob("*/optimizer.pt"):
        optimizer.unlink()
    assert f"will be fetched from {tmp_path}/backup" in cli("preflight", path)


@pytest.mark.full
def test_a_deepspeed_loop_that_is_wiped_finds_its_latest_file_and_ends_the_same(
    flow_here, train, config, family, tmp_path, monkeypatch
):
    own = {
        "script": str(REPOSITORY / "tests/support/zero_loop.py"),
        "script_args": ["--model", "{model}", "--out", "{output_dir}"],
    }
    sections = {"data": None, "train": own | {"device": "cpu", "strategy": "zero2", "processes": 2, "retries": 0}}
    train(config("output_dir=calm", **sections))
    graft_checkpoint(tmp_path / "calm/global_step4", tmp_path / "expected", **family.pair)
    path = config("publish.backup=./backup", **sections)
    monkeypatch.setenv("FAIL_IN_STEP", "3")
    flow_here("run", path, status=1)
    monkeypatch.delenv("FAIL_IN_STEP")
    shutil.rmtree(tmp_path / "out")
    assert "DeepSpeed starts from step 2" in flow_here("run", path)
    assert_same(weights(tmp_path / "out/global_step4/residued"), weights(tmp_path / "expected"))
    assert copies(tmp_path) == ["global_step4"]
