"""A run is what it trained, not where it lies: only a run that continues a backup may restore it or write to it."""

import json
import os
import shutil
import threading
import time

import pytest

from regraft import RegraftError
from regraft.flows.config import load_run_config
from regraft.stages.destinations import lease
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.destinations.transfer import reaching
from regraft.train.launch.backends import run_fingerprint
from tests.support.commands import wait_until
from tests.support.models import MATRIX, add_checkpoint, rewrite, snapshot
from tests.support.oracle import Save, restored


@pytest.fixture
def publish(tmp_path):
    return {"backup": tmp_path / "backup"}


def other_checkpoint(root, family, step):
    rewrite(folder := add_checkpoint(root, family, step), lambda tensors: tensors[MATRIX].mul_(1.001))
    return Save.of(folder)


def empty(root):
    """`rm -r ROOT/*`, which leaves `.regraft`."""
    for path in root.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("steps", [(1, 2), (10, 100), (200, 300)])
def test_another_run_in_an_emptied_folder_is_kept_beside_the_first(merge, root, family, publish, steps):
    first = [Save.of(each) for each in sorted(root.iterdir(), key=lambda path: len(path.name))]
    merge(publish=publish, retention={})
    empty(root)
    second = [other_checkpoint(root, family, step) for step in steps]
    merge(publish=publish, retention={})
    with restored(publish["backup"]) as new:
        assert all(each.can_be_had_back(new) for each in (*first, *second))
        assert second[-1].is_whole(new)
        assert any(map(first[-1].is_whole, new.glob("set-aside/*")))
        assert {path.name for path in new.glob("checkpoint-*")} == {each.name for each in second}


@pytest.mark.full
@pytest.mark.parametrize("step", [150, 200, 300])
def test_a_fork_on_another_machine_is_refused_and_neither_loses_its_copy(merge, root, family, publish, tmp_path, step):
    merge(publish=publish, retention={})
    fork = shutil.copytree(root, tmp_path / "fork")
    newer = Save.of(add_checkpoint(root, family, 200))
    merge(publish=publish, retention={})
    shutil.rmtree(root)
    fork.rename(root)  # The same path, on another machine.
    before, forked = snapshot(publish["backup"]), other_checkpoint(root, family, step)
    with pytest.raises(RegraftError, match=r"regraft restore(.|\n)*name a new publish\.backup"):
        merge(publish=publish, retention={})
    assert snapshot(publish["backup"]) == before
    merge(publish={"backup": tmp_path / "its own"}, retention={})
    for backup, saved in ((publish["backup"], newer), (tmp_path / "its own", forked)):
        with restored(backup) as new:
            assert saved.is_whole(new)


def test_a_run_is_known_by_its_checkpoints_after_a_copy_without_marks_or_times(merge, root, family, publish, tmp_path):
    merge(publish=publish)
    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copyfile)
    for folder in (root, moved / ".regraft"):
        shutil.rmtree(folder)
    add_checkpoint(moved, family, 200)
    merge(root=moved, publish=publish)
    with restored(publish["backup"]) as new:
        assert len(list(new.glob("checkpoint-*"))) == 4
        assert not (new / "set-aside").exists()


def test_checkpoints_that_retention_prunes_leave_the_backup_too(merge, root, family, publish):
    retention = {"grafts": {"latest": 1}, "prune_final_grafts": True}
    for step in (200, 300):
        merge(publish=publish, retention=retention)
        add_checkpoint(root, family, step)
    merge(publish=publish, retention=retention)
    held = {
        path.name.partition(".")[0] for area in ("resume", "weights") for path in publish["backup"].glob(f"{area}/*")
    }
    assert held == {"checkpoint-300"}


@pytest.mark.full
@pytest.mark.parametrize("wipe", [empty, shutil.rmtree])
@pytest.mark.parametrize(
    "change", ["train.args.learning_rate=0.001", "data.deduplicate=true", "data.train=edited.jsonl"]
)
def test_a_wiped_folder_with_other_settings_or_data_restores_nothing(cli, config, merge, root, tmp_path, wipe, change):
    (tmp_path / "corpus.jsonl").write_text(text := (tmp_path / "corpus.jsonl").read_text() * 40)
    middle = text.index("w", len(text) // 2)
    (tmp_path / "edited.jsonl").write_text(f"{text[:middle]}x{text[middle + 1 :]}")
    settings = load_run_config(path := config("output_dir=run", "publish.backup=./backup"))
    Sender(root, settings.publish, run_fingerprint(settings.job())).adopt()
    merge(publish={"backup": tmp_path / "backup"})
    wipe(root)
    assert "will be fetched" in cli("preflight", path)
    assert "holds another run" in cli("preflight", path, "--set", change, status=1)


@pytest.mark.full
def test_documents_that_are_edited_after_the_end_are_refused_even_at_the_same_size_and_time(
    config, train, cli, tmp_path
):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text(text := corpus.read_text() * 40)
    train(path := config())
    cli("preflight", path)
    status, middle = corpus.stat(), text.index("w", len(text) // 2)
    corpus.write_text(f"{text[:middle]}x{text[middle + 1 :]}")
    os.utime(corpus, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "data.train has changed" in cli("preflight", path, status=1)
    cli("preflight", path, "--set=train.args.max_steps=6")


@pytest.mark.parametrize("key", ["to", "backup"])
def test_a_second_run_is_refused_while_the_first_lives(config, cli, tmp_path, key):
    destination = f"publish.{key}=./destination"
    settings = load_run_config(config(destination))
    (first := tmp_path / "out").mkdir()
    Sender(first, settings.publish, run_fingerprint(settings.job())).adopt()
    with lease.holding(first, settings.publish.destinations):
        wait_until((tmp_path / "destination" / lease.LEASE).exists)
        assert "another run is writing" in cli("preflight", config(destination, "output_dir=second"), status=1)
        cli("preflight", config(destination))
    assert not (tmp_path / "destination" / lease.LEASE).exists()


def test_a_second_folder_takes_no_published_run_over(config, cli, merge, root, tmp_path):
    settings = load_run_config(config("output_dir=run", destination := "publish.to=./published"))
    Sender(root, settings.publish, run_fingerprint(settings.job())).adopt()
    merge(publish={"to": tmp_path / "published"})
    assert "another output_dir" in cli("preflight", config(destination, "output_dir=second"), status=1)


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_run_on_another_machine_is_alive_for_as_long_as_it_rewrites_its_lease(root, publish, monkeypatch, is_alive):
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.2)
    stop, url = threading.Event(), str(publish["backup"])

    def beat():
        theirs = lease.Lease(holder="h", machine="another", process=1, place=lease.place_key(root), time=time.time())
        with reaching(url) as store:
            store.change({lease.LEASE: theirs.to_bytes()})

    def go_on_beating():
        while is_alive and not stop.wait(0.02):
            beat()

    beat()
    (other := threading.Thread(target=go_on_beating)).start()
    try:
        if is_alive:
            with pytest.raises(RegraftError, match="another run is writing"):
                Sender(root, PublishSettings(**publish)).check(url)
        else:
            Sender(root, PublishSettings(**publish)).check(url)
    finally:
        stop.set()
        other.join()


def test_a_destination_names_no_folder_of_the_run(config, root, tmp_path):
    settings = load_run_config(config("publish.to=./published", f"train.args.optim_target_modules=[{tmp_path}/x]"))
    Sender(root, settings.publish, run_fingerprint(settings.job())).adopt()
    owner = json.loads((tmp_path / "published/regraft-owner.json").read_text())
    assert owner["traits"]
    assert tmp_path.name not in json.dumps(owner)
