"""What the second release stored opens whole, is not made again, and carries on."""

import json
import shutil
from pathlib import Path
from tempfile import mkdtemp

import pytest

from regraft import verify_output
from regraft.run.scores import read_scores
from tests.released.write_version_2 import ARCHIVE as ARCHIVE
from tests.released.write_version_2 import HERE as HERE
from tests.support.llama_cpp import stand_in
from tests.support.models import assert_same, snapshot, weights
from tests.support.oracle import Save, restored

pytestmark = pytest.mark.xdist_group("released-2")  # They share one folder.
CLEANED = ("checkpoint-2", "checkpoint-4")


@pytest.fixture(autouse=True)
def llama_cpp(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP", str(stand_in(tmp_path / "llama.cpp")))


@pytest.fixture
def ungrafts_as_it_did(stored, cli, tmp_path):
    def check(root, *names, run="run"):
        for name in names:
            cli("ungraft", root / name, "--out", back := mkdtemp(dir=tmp_path))
            assert_same(weights(Path(back)), weights(stored / "ungrafted" / run / name))

    return check


def lose(stored, *names):
    for name in names:
        shutil.rmtree(stored / name)


def test_it_opens_whole(stored, cli, ungrafts_as_it_did):
    status = json.loads(cli("status", stored / "run", "--json"))
    models = [*status["checkpoints"], status["tuned"]]
    assert [each["state"] for each in models] == ["final", "final", "grafted", "grafted"]
    assert all(each["published"] and each["scores"] and each["export"] for each in models)
    versions = [json.loads(next(stored.glob(f"run/{name}/*/undo.json")).read_text()) for name in CLEANED]
    assert [each["format_version"] for each in versions] == [1, 2]
    ungrafts_as_it_did(stored / "run", *CLEANED)
    for folder in (*stored.glob("run/*/residued"), stored / "run/tuned", *stored.glob("published/[ct]*")):
        verify_output(folder)
    cli("verify", stored / "run/tuned.export")


def test_nothing_done_is_done_again_and_its_undo_stops_needing_the_users_models(
    stored, flow_here, times, ungrafts_as_it_did
):
    done = [*stored.glob("run/checkpoint-*"), *stored.glob("run/tuned*"), stored / "run/.regraft/generations-v1"]
    done += [*stored.glob("published/*/"), stored / "backup/resume", stored / "backup/undo"]
    before, texts = times(*done), snapshot(stored / "run/synthetic")
    output = flow_here("run", stored / "run.yaml")  # Its generator's address answers nothing.
    assert "training had already finished" in output
    assert "scoring" not in output
    assert times(*done) == before
    assert texts.items() <= snapshot(stored / "run/synthetic").items()
    assert json.loads((stored / "run/regraft-run.json").read_text())["regraft"] == "0.2.0"
    lose(stored, "base", "instruct")
    ungrafts_as_it_did(stored / "run", *CLEANED)
    lose(stored, "run")
    with restored(stored / "backup") as root:
        ungrafts_as_it_did(root, *CLEANED)
        assert texts.items() <= snapshot(root / "synthetic").items()
        verify_output(root / "tuned")


def test_it_carries_on_with_exact_records_although_it_stored_the_old_default(stored, cli, flow_here):
    assert json.loads((stored / "run/regraft-run.json").read_text())["settings"]["retention"]["undo"] == "rounded"
    saved = Save.of(stored / "run/checkpoint-6")
    newer = shutil.copytree(stored / "run/checkpoint-6", stored / "run/checkpoint-8", copy_function=shutil.copyfile)
    for ours in newer.glob("residued*"):
        shutil.rmtree(ours)
    (newer / "trainer_state.json").write_text('{"global_step": 8}')
    flow_here("merge", stored / "run", "--set=tune=null", "--set=export=null", "--set=retention.allow_lossy=true")
    assert not saved.has_weights(stored / "run")
    assert saved.can_be_had_back(stored / "run")
    assert [path.name.partition(".")[0] for path in stored.glob("backup/resume/*")] == ["checkpoint-8"]


def test_its_scores_are_measured_again_before_a_new_graft_is_ranked_against_them(stored, cli, flow_here):
    root = stored / "run"
    earlier = read_scores(root, "checkpoint-6").measured_with
    newer = shutil.copytree(root / "checkpoint-6", root / "checkpoint-8", copy_function=shutil.copyfile)
    for ours in newer.glob("residued*"):
        shutil.rmtree(ours)
    (newer / "trainer_state.json").write_text('{"global_step": 8}')
    flow_here("merge", root, "--set=tune=null", "--set=export=null", "--set=retention.allow_lossy=true")
    scores = [read_scores(root, name) for name in (*CLEANED, "checkpoint-6", "checkpoint-8", "reference-instruct")]
    assert len({found.measured_with for found in scores} | {earlier}) == 2
    assert all(found.measured_with != earlier and "declined" in found.metrics for found in scores)
    assert json.loads(cli("status", root, "--json"))["checkpoints"][2]["state"] == "final"


def test_the_copy_is_taken_from_models_that_have_moved_since(stored, flow_here, ungrafts_as_it_did):
    moved = {role: (stored / role).rename(stored / f"moved-{role}") for role in ("base", "instruct")}
    others = (f"--set={name}=null" for name in ("evaluate", "tune", "export", "publish"))
    flow_here("merge", stored / "run", "--base", moved["base"], "--instruct", moved["instruct"], *others)
    lose(stored, "moved-base", "moved-instruct")
    ungrafts_as_it_did(stored / "run", *CLEANED)


def test_its_backup_is_restored_with_the_published_grafts(stored, cli, ungrafts_as_it_did):
    newest = Save.of(stored / "run/checkpoint-6")
    lose(stored, "run")
    assert "--published" in cli("restore", stored / "backup", stored / "run", status=1)
    cli("restore", stored / "backup", stored / "run", "--published", stored / "published")
    assert newest.is_whole(stored / "run")
    ungrafts_as_it_did(stored / "run", *CLEANED)


def test_the_backup_of_a_released_pod_is_restored(stored, cli, ungrafts_as_it_did, states):
    cli("restore", stored / "pod-backup", stored / "pod")
    assert states(stored / "pod") == {"checkpoint-1": "final", "checkpoint-2": "pending"}
    ungrafts_as_it_did(stored / "pod", "checkpoint-1", run="pod")


@pytest.mark.parametrize("change", ["--set=synthesize.seed=7", "--set=synthesize.times=9"])
def test_its_texts_stand_however_passages_are_cut_today_until_a_setting_changes(stored, cli, monkeypatch, change):
    monkeypatch.setattr("regraft.data.passages.title_from", lambda names: "Another title")
    before = (stored / "run/synthetic/texts.jsonl").read_bytes()
    cli("synthesize", stored / "run.yaml")  # Its generator's address answers nothing.
    assert "will go to" in cli("synthesize", stored / "run.yaml", change, "--dry-run")
    assert (stored / "run/synthetic/texts.jsonl").read_bytes() == before
