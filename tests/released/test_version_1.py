"""What the first release stored opens whole, is not made again, and carries on."""

import json
import shutil

import pytest
import torch

from regraft import Checkpointing, graft_checkpoint, verify_output
from regraft.core.keys import key_of
from regraft.flows.config import load_run_config
from regraft.train.launch.backends import run_fingerprint
from tests.released import mixed_data
from tests.released.write_version_1 import ARCHIVE
from tests.released.write_version_1 import HERE as HERE
from tests.support.models import assert_same, load_whole, weights

pytestmark = pytest.mark.xdist_group("released")  # They share one folder.
RULES = "--set=graft.rules=[{match: '*.mlp.*', scale: 0.5}]"


def test_it_opens_whole(stored, cli, tmp_path):
    rows = json.loads(cli("status", stored / "run", "--json"))["checkpoints"]
    assert [row["state"] for row in rows] == ["final", "grafted", "grafted"]
    assert all(row["published"] and row["scores"] for row in rows)
    assert rows[-1]["backup"]
    outputs = [*stored.glob("*/*/residued"), *stored.glob("published/checkpoint-*"), stored / "residual"]
    assert len(list(map(verify_output, outputs))) == 9
    rules = [{"match": "*.mlp.*", "scale": 0.5}]
    graft_checkpoint(stored / "merged/checkpoint-3", tmp_path / "out", residual=stored / "residual", rules=rules)
    assert_same(weights(tmp_path / "out"), weights(stored / "merged/checkpoint-3/residued"))
    model = load_whole(stored / "base")
    saver = Checkpointing(model, stored / "loop", torch.optim.SGD(model.parameters()))
    assert saver.load_model_states() == saver.load_training_states()
    assert (saver.step, saver.best_val_loss) == (1, 2.0)
    assert_same(model.state_dict(), weights(stored / "checkpoint"))


def test_a_fault_that_it_remembered_is_not_tried_again(stored, cli):
    output = cli("status", stored / "merged", "--json", f"--set=model.residual={stored}/residual", RULES)
    assert [row["state"] for row in json.loads(output)["checkpoints"]] == ["final", "failed", "grafted"]


def test_nothing_done_is_done_again(stored, flow, times):
    done = [*stored.glob("run/checkpoint-*"), *(stored / name for name in ("run/.regraft/scores-v1", "published"))]
    before = times(*done, stored / "backup/resume")
    output = flow("run", stored / "run.yaml").finish()
    assert "training had already finished" in output
    assert times(*done, stored / "backup/resume") == before


@pytest.mark.full
def test_its_backup_is_restored_onto_an_empty_disk_and_training_carries_on(stored, flow, states):
    shutil.rmtree(stored / "run")
    settings = ("train.args.max_steps=8", "evaluate=null", "retention.checkpoints.latest=1")
    output = flow("run", stored / "run.yaml", *(f"--set={each}" for each in settings)).finish()
    assert "resuming from checkpoint-6" in output
    assert states(stored / "run") == {"checkpoint-6": "final", "checkpoint-8": "grafted"}
    assert [path.name.partition(".")[0] for path in stored.glob("backup/resume/*")] == ["checkpoint-8"]


def test_an_unfinished_run_resumes_on_todays_data_and_says_so(stored, cli, train):
    def warnings(*flags):
        return json.loads(cli("data", stored / "run.yaml", "--json", *flags))["warnings"]

    assert not warnings()
    shutil.rmtree(stored / "run/checkpoint-6")
    (warning,) = warnings()
    assert "the order of the data and the held-out text have changed" in warning
    assert not warnings("--restart")
    assert train(stored / "run.yaml") == "training finished, at checkpoint-6"
    optimizer = torch.load(stored / "run/checkpoint-6/optimizer.pt")
    assert {int(state["step"]) for state in optimizer["state"].values()} == {6}
    assert json.loads((stored / "run/regraft-attempts.json").read_text())["attempts"][0]["from_step"] == 4
    assert not warnings("--set=train.args.max_steps=8")


def test_its_fingerprint_of_a_folder_with_other_splits_and_kinds_of_file_is_recognised(stored):
    mixed_data.write(stored)
    job = load_run_config(stored / "run.yaml", [{"data": mixed_data.SETTINGS | {"validation": []}}]).job()
    assert "aff749f9785df78e" in run_fingerprint(job)["data.train"].spellings


def test_a_new_key_does_not_depend_on_how_python_spells_the_facts():
    assert key_of({"a": 0, "b": (1.5, None)}) == key_of({"b": [1.5, None], "a": 0.0}) == "e84fc27bc2c8378c"
    assert len({key_of(each) for each in (0, False, "0", None, 0.5)}) == 5


def test_an_undo_record_of_version_1_gives_its_weights_back(stored, cli, tmp_path):
    """`regraft clean --set retention.undo=exact` wrote it, for this checkpoint."""
    folder, record = stored / "run/checkpoint-4", tmp_path / "record"
    shutil.unpack_archive(ARCHIVE.with_name("undo-record-1.tar.gz"), record, filter="data")
    cli("ungraft", folder, "--record", record, "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), weights(folder))


def test_what_it_cleaned_up_has_no_record_and_what_it_grafted_gets_one(stored, cli, tmp_path):
    assert "no undo record" in cli("ungraft", stored / "run/checkpoint-2", "--out", tmp_path / "back", status=1)
    cli("ungraft", stored / "run/checkpoint-2", "--out", tmp_path / "approximate", "--approximate")
    load_whole(tmp_path / "approximate")
    saved = weights(stored / "run/checkpoint-4")
    cli("clean", stored / "run", "--set=retention={undo: exact, checkpoints: {latest: 1}}")
    cli("ungraft", stored / "run/checkpoint-4", "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), saved)
