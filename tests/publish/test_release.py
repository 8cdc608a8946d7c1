import json
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from regraft import RegraftError
from regraft.flows.config import load_merge_config
from regraft.flows.stages import STAGES
from regraft.run.keeping import HeldBackError, Stages
from regraft.run.locks import lock_in
from regraft.run.run_file import write_run_settings
from regraft.stages.destinations import survival
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.release import releasing as release
from tests.support.commands import wait_until
from tests.support.hub import REPOSITORY, serving_hub
from tests.support.models import edit_json, flip_byte, snapshot
from tests.support.oracle import Save, restored


@pytest.fixture
def volume():
    """A folder that is not on the container's disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def safe(volume):
    return {"to": volume / "published", "backup": volume / "backup", "lasting_folders": [volume], "release_seconds": 0}


@pytest.fixture
def let_go(finished, runpodctl, safe, monkeypatch):
    monkeypatch.setattr(release, "_SETTLING_SECONDS", 0)

    def run(**changes):
        settings = PublishSettings(**{**safe, "release": "delete", **changes})
        release.release(Sender(finished, settings), Stages(STAGES, [settings]), finished, False, lambda: None)

    return run


@pytest.fixture
def held(let_go, runpodctl):
    def run(reason, **changes):
        with pytest.raises(HeldBackError, match=reason):
            let_go(**changes)
        assert not runpodctl()

    return run


def test_an_idle_watch_releases_the_pod_once_every_file_has_a_copy(merging, finished, runpodctl, safe, volume):
    (finished / "checkpoint-9/notes.txt").write_text("mine")
    flags = ("--watch", "--cleanup", "--set=merge.idle_limit_seconds=1", "--release")
    command = merging(*flags, env={"RUNPODCTL_NEW": "stops"}, **safe | {"release_seconds": 120})
    assert "the machine is being released: " in command.finish(-signal.SIGKILL, linger=20)
    assert runpodctl() == ["pod stop pod123"]
    assert set(snapshot(finished).values()) <= set(snapshot(volume).values())
    assert len(list(volume.rglob("model.safetensors"))) == 6, "three grafts, a checkpoint and two inputs, each once"


@pytest.mark.full
def test_with_an_upload_that_fails_the_pod_stays_nothing_is_deleted_and_the_user_is_told(
    merging, finished, runpodctl, safe, webhook, server
):
    before, (notify, received) = snapshot(finished), webhook(PREFECT_API_URL=server)
    with serving_hub() as hub:
        hub.refuses_weights = True
        flags = ("--cleanup", "--release", "delete", notify)
        output = merging(*flags, env=hub.env, **safe | {"to": REPOSITORY}).finish(1)
    assert "the machine was not released: the upload of checkpoint-9" in output
    assert not runpodctl()
    assert before.items() <= snapshot(finished).items()
    (message,) = received
    assert "goes on costing money" in message["body"]


def test_a_run_whose_trainer_failed_is_released_after_its_log_is_copied(flow_here, config, tmp_path, volume, finished):
    (tmp_path / "train.py").write_text("import os; os.environ.get('REGRAFT_RESUME'); raise SystemExit('it broke')")
    (finished / "checkpoint-100/trainer_state.json").write_text('{"global_step": 100, "max_steps": 200}')
    publish = {
        "backup": str(volume / "b"),
        "lasting_folders": [str(volume)],
        "release": ["touch", str(volume / "a; b")],
    }
    path = config("train.script=train.py", "train.retries=0", "output_dir=run", publish=publish)
    assert "it broke" in flow_here("train", path, status=1)
    assert (volume / "a; b").exists()
    assert "it broke" in next(volume.glob("b/rest/logs.*/files/*.log")).read_text()


def test_it_is_held_back_while_files_have_no_copy_that_outlives_it(held, merge, safe, tmp_path):
    merge(publish=safe | {"backup": None}, retention={})
    held(
        r"no verified copy elsewhere \(checkpoint-10, checkpoint-100, .*\), and publish.backup is not set",
        backup=None,
    )
    held("would be wiped too", backup=tmp_path / "backup")


@pytest.mark.parametrize("copy", ["published/checkpoint-9", "backup/resume/*/files"])
def test_it_is_held_back_if_a_copy_has_changed_since(held, let_go, merge, safe, volume, runpodctl, copy):
    merge(publish=safe, retention={})
    flip_byte(next(volume.glob(f"{copy}/model.safetensors")))
    held("has changed")
    merge(publish=safe)
    let_go()
    assert runpodctl() == ["pod delete pod123"]


def test_it_is_held_back_while_any_trainer_is_alive(held, finished, start, gpus):
    gpus()
    with lock_in(finished, "trainer-0", finished):
        held("a trainer is alive")
    with lock_in(finished, "trainer-1", finished):
        held("another regraft process")
    sleep = "import os, time; os.fork() and os._exit(0); print('up', flush=True); time.sleep(600)"  # Not our child.
    trainer = start("python", "-c", sleep, f"--output_dir={finished}")
    wait_until(lambda: "up" in trainer.output and trainer.process.poll() is not None)
    held("was started on")
    trainer.kill_all()
    edit_json(finished / "checkpoint-100/trainer_state.json", max_steps=200)
    trainer = start("python", "-c", f"import torch; {sleep}")
    wait_until(lambda: "up" in trainer.output and trainer.process.poll() is not None)
    held("runs torch")
    gpus({"total": 80, "free": 1, "busy": True})
    held("GPU 0 has a process on it")


def test_a_folder_with_no_checkpoint_releases_nothing(runpodctl, tmp_path):
    with pytest.raises(HeldBackError, match="may have saved elsewhere"):
        release.release(Sender(tmp_path, PublishSettings(release="delete")), Stages(), tmp_path, False, lambda: None)


def test_stopping_keeps_the_volume_and_deleting_only_a_network_volume(runpodctl, volume, monkeypatch):
    monkeypatch.setattr(survival, "POD_VOLUME", volume)
    actions = [PublishSettings(release=action) for action in ("stop", "delete", ["halt"])]
    assert [survival.survives(volume / "run", each) for each in actions] == [True, False, False]
    monkeypatch.setenv("RUNPOD_VOLUME_ID", "volume123")
    assert [survival.survives(volume / "run", each) for each in actions] == [True, True, False]
    assert not survival.survives("/not-mounted/run", PublishSettings(release="stop", lasting_folders=["/not-mounted"]))


@pytest.mark.parametrize("new", ["unknown", "forbidden"])
def test_where_one_spelling_is_refused_the_other_is_tried(let_go, runpodctl, monkeypatch, new):
    monkeypatch.setenv("RUNPODCTL_NEW", new)
    let_go()
    assert runpodctl() == ["pod delete pod123", "remove pod pod123"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("new", "old", "said"),
    [
        ("forbidden", "forbidden", "statuscode 403"),
        ("forbidden", "fails", "stop failed; status is RUNNING"),
        ("accepts", "accepts", "was accepted, but the pod is still running 0.1 s later"),
    ],
)
def test_a_stop_that_is_refused_or_lies_is_a_failure_with_nothing_lost(
    flow_here, finished, family, runpodctl, safe, monkeypatch, new, old, said
):
    monkeypatch.setenv("RUNPODCTL_NEW", new)
    monkeypatch.setenv("RUNPODCTL_OLD", old)
    before, settings = snapshot(finished), json.dumps(safe | {"release_seconds": 0.1}, default=str)
    pair = ["--base", family.base, "--instruct", family.instruct]
    output = flow_here("merge", finished, *pair, f"--set=publish={settings}", "--release", status=1)
    (message,) = (line for line in output.splitlines() if line.startswith("error: the machine was not"))
    assert said in message
    assert "of the pod" not in output
    assert runpodctl() == ["pod stop pod123", "stop pod pod123"]
    assert before.items() <= snapshot(finished).items()


def test_a_later_merge_takes_the_runs_destinations_but_not_its_release(root):
    write_run_settings(root, {"publish": {"to": "s3://bucket/run", "release": "delete"}})
    assert load_merge_config(root).publish == PublishSettings(to="s3://bucket/run")


def test_preflight_proves_the_destinations_and_foresees_a_release_that_is_held_back(cli, config, runpodctl, tmp_path):
    (tmp_path / "file").touch()
    output = cli("preflight", config("publish={to: ./file/x}"), "--release", status=1)
    assert f"error   publish: {tmp_path}/file/x" in output
    assert "so it will be held back" in output
    assert not runpodctl()


def test_it_is_held_back_while_an_undo_needs_a_model_that_it_would_wipe(held, merge, safe, family, finished):
    merge(publish=safe, retention={})
    shutil.rmtree(finished / "undo-inputs")
    held(f"needs {family.base}")


@pytest.mark.parametrize("publishes", [True, False])
def test_what_was_cleaned_up_comes_back_after_the_pod_has_gone_with_the_models(
    let_go, merge, safe, family, finished, publishes
):
    saves = [Save.of(each) for each in finished.iterdir()]
    merge(publish=safe if publishes else safe | {"to": None}, retention={})
    let_go()
    assert not list(safe["backup"].glob("rest/checkpoint-9*")), "all that it needs is in the backup already"
    for folder in (finished, family.base, family.instruct):
        shutil.rmtree(folder)
    with restored(safe["backup"]) as root:
        assert all(each.can_be_had_back(root) for each in saves)


@pytest.mark.parametrize("fault", [OSError(5, "Input/output error"), KeyError("a bug")], ids=["an OSError", "a bug"])
def test_it_is_considered_after_any_failure(merge, finished, safe, runpodctl, monkeypatch, fault):
    merge(publish=safe)

    def fail(*_):
        raise fault

    monkeypatch.setattr("regraft.tasks.driver.schedule", fail)
    with pytest.raises((RegraftError, KeyError), match=r"Input/output error|a bug") as raised:
        merge(publish=safe | {"release": "stop"})
    assert runpodctl() == ["pod stop pod123"], raised.value


def test_it_is_considered_after_a_failure_before_training_but_not_after_preflights(flow_here, config, finished, volume):
    path = config(
        "output_dir=run", "merge.python_bin=/no/python", "train.script=run.yaml", publish={"release": ["true"]}
    )
    assert "the machine was not released: " in flow_here("run", path, status=1)
    output = flow_here("run", path, "--set", "train.script=missing.py", status=1)
    assert "preflight found" in output
    assert "the machine was not released: " not in output
