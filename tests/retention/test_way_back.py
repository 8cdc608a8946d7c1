"""With the defaults, an undo needs nothing that the user can change, and a good checkpoint stays resumable."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch

from regraft import RegraftError, extract_residual
from regraft.graft import residual_check
from regraft.graft.undo import inputs
from tests.support.models import MATRIX, add_checkpoint, flip_byte, rewrite, snapshot, with_source
from tests.support.oracle import Save
from tests.support.talking import make_talking_family


@pytest.fixture
def saves(root):
    return [Save.of(each) for each in root.iterdir()]


@pytest.fixture
def residual(family, tmp_path):
    extract_residual(**family.pair, out=tmp_path / "stored")
    return tmp_path / "stored"


def update(model):
    rewrite(model, lambda tensors: tensors[MATRIX].mul_(1.01))


def copies(root):
    return sorted(root.glob("undo-inputs/*/*.safetensors"))


@pytest.mark.parametrize("harm", [update, shutil.rmtree, lambda model: model.rename(model.with_name("moved"))])
def test_the_weights_come_back_whatever_becomes_of_the_local_models(merge, root, family, saves, harm):
    merge(retention={})
    assert with_source(root) == [100]
    harm(family.instruct)
    shutil.rmtree(family.base)
    assert all(each.can_be_had_back(root) for each in saves)


def test_a_residual_that_is_extracted_again_ends_no_undo_and_the_grafts_can_be_redone(
    merge, root, family, saves, residual
):
    merge(model={"residual": residual}, retention={})
    update(family.instruct)
    extract_residual(**family.pair, out=residual)
    assert all(each.can_be_had_back(root) for each in saves)
    assert len(merge(model={"residual": residual}, redo_final=True)) == 3
    shutil.rmtree(residual)
    assert all(each.can_be_had_back(root) for each in saves)


def test_one_copy_serves_the_run_also_after_the_models_have_moved_and_is_no_link(merge, root, family, tmp_path):
    merge(retention={})
    first = copies(root)
    moved = {role: shutil.move(path, tmp_path / f"moved-{role}") for role, path in family.pair.items()}
    saved = Save.of(root / "checkpoint-100")
    add_checkpoint(root, family, 200)
    merge(model=moved, retention={})
    assert copies(root) == first
    assert [path.stat().st_nlink for path in first] == [1, 1]
    for path in moved.values():
        shutil.rmtree(path)
    shutil.rmtree(root / ".regraft")
    assert with_source(root) == [200]
    assert saved.can_be_had_back(root)


def test_a_copy_that_was_damaged_is_mended_before_the_next_deletion(merge, root, family, saves):
    merge(retention={"checkpoints": {"latest": 2}})
    flip_byte(copies(root)[0])
    merge(retention={})
    shutil.rmtree(family.base)
    shutil.rmtree(family.instruct)
    assert with_source(root) == [100]
    assert all(each.can_be_had_back(root) for each in saves)


def test_nothing_is_deleted_while_the_inputs_cannot_be_copied(merge, root, monkeypatch):
    monkeypatch.setattr(inputs, "_clone", lambda original, copy: copy.write_bytes(b"cut off"))
    with pytest.raises(RegraftError, match="2 failed"):
        merge(retention={})
    assert with_source(root) == [9, 10, 100]


def test_a_damaged_stored_residual_is_refused_and_earns_no_deletion(merge, root, residual, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(residual_check, "_QUICKLY_READ_BYTES", 0)
    merge(model={"residual": residual})
    flip_byte(next(residual.glob("*.safetensors")), -5000)
    cli("clean", root, "--set=retention.undo=none", status=1)
    assert with_source(root) == [9, 10, 100]
    cli("graft", root / "checkpoint-9", "--residual", residual, "--out", tmp_path / "graft", status=1)
    with pytest.raises(RegraftError, match="the residual is damaged"):
        merge(model={"residual": residual})


@pytest.mark.parametrize(("undo", "is_apart"), [("exact", False), ("none", False), ("exact", True)])
def test_a_final_graft_that_is_moved_away_is_missed_until_it_is_back(merge, root, tmp_path, states, undo, is_apart):
    settings = {"out": tmp_path / "grafts"} if is_apart else {}
    merge(retention={"undo": undo}, **settings)
    home = settings.get("out", root)
    graft = home / ("checkpoint-9" if is_apart else "checkpoint-9/residued")
    graft.rename(tmp_path / "served")
    assert states(home)["checkpoint-9"] == "damaged"
    with pytest.raises(RegraftError, match="only copy"):
        merge(**settings)
    graft.symlink_to(tmp_path / "served")
    merge(**settings)
    assert states(home)["checkpoint-9"] == "final"


@pytest.mark.parametrize("ruin", ["noise", "fails the gate"])
def test_the_last_good_checkpoint_stays_resumable_here_and_in_the_backup(merge, tmp_path, cli, ruin):
    family, root, backup = make_talking_family(tmp_path / "talking"), tmp_path / "talks", tmp_path / "backup"
    evaluate = {"quick": True, "max_new_tokens": 3} if ruin == "fails the gate" else None

    def save_and_merge(step, is_good):
        folder = add_checkpoint(root, family, step)
        if is_good:  # Less of what made it talk for ever.
            rewrite(folder, lambda tensors: tensors["lm_head.weight"].mul_(0.5))
        elif ruin == "noise":
            rewrite(folder, lambda tensors: {name: torch.randn_like(each) * 0.02 for name, each in tensors.items()})
        saved = Save.of(folder)
        with pytest.raises(RegraftError, match="failed") if step > 1 else nullcontext():
            merge(root=root, model=family.pair, retention={}, evaluate=evaluate, publish={"backup": backup})
        return saved

    def resumable_there():
        return sorted(path.name.partition(".")[0] for path in backup.glob("resume/*"))

    good, _, _ = (save_and_merge(step, step == 1) for step in (1, 2, 3))
    assert good.is_whole(root)
    assert json.loads(cli("status", root, "--json"))["last_good"] == "checkpoint-1"
    assert resumable_there() == ["checkpoint-1", "checkpoint-3"]
    assert good.files.items() <= snapshot(next(backup.glob("resume/checkpoint-1.*/files"))).items()
    save_and_merge(4, True)
    assert not good.has_weights(root)
    assert resumable_there() == ["checkpoint-4"]
