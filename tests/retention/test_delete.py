import json
import shutil

import pytest
import torch

from regraft import graft_checkpoint, verify_output
from regraft.core.storage import tree_bytes
from regraft.run.run_file import write_run_settings
from tests.support.commands import at_every_change
from tests.support.models import MATRIX, edit_json, flip_byte, left_in, rewrite, snapshot, with_source
from tests.support.oracle import Save


@pytest.fixture
def grafted(root, family):
    for checkpoint in list(root.iterdir()):
        graft_checkpoint(checkpoint, checkpoint / "residued", **family.pair)
    return root


@pytest.mark.parametrize(("undo", "error"), [("none", 0), ("rounded", 0.05), ("exact", 0.15)])
def test_a_dry_run_says_what_clean_then_frees_and_why_the_rest_stays(grafted, cli, undo, error):
    before, size, setting = snapshot(grafted), tree_bytes(grafted), f"--set=retention.undo={undo}"
    assert "stays: the resume checkpoint" in cli("clean", grafted, "--dry-run", setting)
    promised = json.loads(cli("status", grafted, "--json", setting))
    assert snapshot(grafted) == before
    cli("clean", grafted, setting)
    copied = tree_bytes(grafted / "undo-inputs")
    assert copied == pytest.approx(promised["would_copy"], rel=0.01)
    assert size + copied - tree_bytes(grafted) == pytest.approx(promised["would_free"], rel=error)
    stays = {name: content for name, content in before.items() if "residued" in name or "-100/" in name}
    records = {name: content for name, content in snapshot(grafted).items() if "residued.undo-" in name}
    copies = {name: content for name, content in snapshot(grafted).items() if name.startswith("undo-inputs/")}
    assert snapshot(grafted) == stays | records | copies
    assert sum(name.endswith(".safetensors") for name in copies) == (0 if undo == "none" else 2)
    counted = sum(each["undo_bytes"] for each in json.loads(cli("status", grafted, "--json"))["checkpoints"])
    assert counted == sum(len(content) for name, content in records.items() if not name.endswith("undo.json"))


def test_the_users_files_and_symlinks_stay(grafted, cli, tmp_path):
    folder = grafted / "checkpoint-9"
    (folder / "notes.txt").write_text("mine")
    (folder / "evals").mkdir()
    (folder / "evals/config.json").write_text("{}")
    (folder / "optimizer.pt").rename(tmp_path / "elsewhere.pt")
    (folder / "optimizer.pt").symlink_to(tmp_path / "elsewhere.pt")
    assert "evals/config.json, notes.txt, optimizer.pt" in cli("clean", grafted)
    assert left_in(folder) == ["evals", "notes.txt", "optimizer.pt", "residued"]
    assert (tmp_path / "elsewhere.pt").exists()


def test_a_checkpoint_behind_a_symlink_stays(grafted, cli, tmp_path):
    (grafted / "checkpoint-9").symlink_to((grafted / "checkpoint-9").rename(tmp_path / "other disk"))
    before = snapshot(tmp_path / "other disk")
    cli("clean", grafted)
    assert snapshot(tmp_path / "other disk") == before


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "rng_state.pth"])
def test_an_older_resume_checkpoint_stays_until_a_newer_one_parses(grafted, cli, file):
    path = grafted / "checkpoint-100" / file
    path.write_bytes(path.read_bytes()[:-30])
    cli("clean", grafted)
    assert with_source(grafted) == [10, 100]


def test_the_trainers_best_checkpoint_stays_while_it_trains(grafted, cli):
    edit_json(grafted / "checkpoint-100/trainer_state.json", best_model_checkpoint="/elsewhere/checkpoint-9")
    cli("clean", grafted)
    assert with_source(grafted) == [9, 100]


def test_best_n_ranks_by_the_trainers_log(grafted, cli):
    history = [{"step": step, "eval_loss": loss} for step, loss in ((9, 3.0), (10, 1.0), (100, 2.0))]
    edit_json(grafted / "checkpoint-100/trainer_state.json", log_history=history)
    cli("clean", grafted, "--set", "retention.checkpoints.best=1")
    assert with_source(grafted) == [10, 100]


def test_a_flipped_bit_in_the_graft_holds_its_source(grafted, cli):
    flip_byte(grafted / "checkpoint-9/residued/model.safetensors")
    assert "checkpoint-9" in cli("clean", grafted, status=1)
    assert with_source(grafted) == [9, 100]


def test_a_source_that_changed_after_its_graft_stays(grafted, cli):
    rewrite(grafted / "checkpoint-9", lambda t: t[MATRIX].add_(1e-3))
    cli("clean", grafted)
    assert with_source(grafted) == [9, 100]


def test_a_partial_graft_holds_its_source_unless_lossy_is_allowed(root, family, cli):
    path = family.residual / "adapter_model.bin"
    torch.save({name: tensor for name, tensor in torch.load(path).items() if name != MATRIX}, path)
    graft_checkpoint(
        root / "checkpoint-9", root / "checkpoint-9/residued", residual=family.residual, allow_partial=True
    )
    graft_checkpoint(root / "checkpoint-100", root / "checkpoint-100/residued", **family.pair)
    assert "allow_lossy" in cli("clean", root)
    assert with_source(root) == [9, 10, 100]
    cli("clean", root, "--set", "retention.allow_lossy=true")
    assert with_source(root) == [10, 100]


def test_checkpoints_without_grafts_go_only_with_their_own_setting(root, cli):
    assert "prune_ungrafted" in cli("clean", root)
    assert with_source(root) == [9, 10, 100]
    cli("clean", root, "--set", "retention.prune_ungrafted=true")
    assert [path.name for path in root.glob("checkpoint-*")] == ["checkpoint-100"]


def test_clean_honours_the_runs_own_retention(grafted, cli):
    write_run_settings(grafted, {"retention": {"checkpoints": {"latest": 2}}})
    cli("clean", grafted)
    assert with_source(grafted) == [10, 100]


def test_a_pruned_graft_is_not_made_again(merge, root):
    retention = {"checkpoints": {"latest": 3}, "grafts": {"latest": 1}}
    merge(retention=retention)
    assert [path.parent.name for path in root.glob("*/residued")] == ["checkpoint-100"]
    assert merge(retention=retention) == []


@pytest.mark.full
def test_a_deletion_that_is_killed_anywhere_is_finished_by_the_next(grafted, family, cli, tmp_path, states):
    shutil.rmtree(grafted / "checkpoint-10")
    spare = shutil.copytree(grafted, tmp_path / "spare")
    saved = Save.of(grafted / "checkpoint-9")
    for _ in at_every_change("kill", "clean", grafted):
        verify_output(grafted / "checkpoint-9/residued")
        away = family.instruct.rename(tmp_path / "away")
        assert saved.can_be_had_back(grafted)
        away.rename(family.instruct)
        cli("clean", grafted)
        assert left_in(grafted / "checkpoint-9") == ["residued"]
        assert saved.can_be_had_back(grafted)
        assert states(grafted) == {"checkpoint-9": "final", "checkpoint-100": "grafted"}
        shutil.rmtree(grafted)
        shutil.copytree(spare, grafted)


@pytest.mark.full
def test_a_pruning_that_is_killed_anywhere_is_finished_by_the_next(grafted, cli, tmp_path):
    shutil.rmtree(grafted / "checkpoint-10")
    cli("clean", grafted)
    spare = shutil.copytree(grafted, tmp_path / "spare")
    pruning = ("clean", grafted, "--set=retention={grafts: {latest: 1}, prune_final_grafts: true}")
    for _ in at_every_change("kill", *pruning):
        cli(*pruning)
        assert not snapshot(grafted / "checkpoint-9")
        shutil.rmtree(grafted)
        shutil.copytree(spare, grafted)
