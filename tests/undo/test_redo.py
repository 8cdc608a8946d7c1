import itertools
import shutil

import pytest

from regraft import RegraftError, verify_output
from regraft.graft.undo.record import records_of
from tests.support.direct import Direct
from tests.support.models import MATRIX, assert_same, edit_json, expected_graft, rewrite, snapshot, weights
from tests.support.oracle import Save, are_same

EXACT = {"undo": "exact"}


def test_it_grafts_onto_a_newer_instruct_model_and_can_still_be_undone(merge, flow, root, family, ungraft, tmp_path):
    newer, folder = shutil.copytree(family.instruct, tmp_path / "newer"), root / "checkpoint-9"
    rewrite(newer, lambda tensors: tensors[MATRIX].mul_(1.1))
    saved, expected = weights(folder), expected_graft(folder, family.base, newer)
    merge(retention=EXACT)
    flow("merge", root, "--base", family.base, "--instruct", newer, "--redo-final").finish()
    assert_same(weights(folder / "residued"), expected)
    assert len(records_of(folder / "residued")) == 1
    shutil.rmtree(family.instruct)
    assert are_same(ungraft(folder), saved)
    assert merge(model={"base": family.base, "instruct": newer}, redo_final=True) == []


def test_with_the_old_inputs_gone_or_no_record_it_fails_and_changes_nothing(merge, root, family, tmp_path):
    merge(retention={"undo": "none", "checkpoints": {"latest": 2}})
    merge(retention={})
    before = snapshot(root / "checkpoint-9"), snapshot(root / "checkpoint-10")
    rewrite(family.instruct, lambda tensors: tensors[MATRIX].mul_(1.1))
    shutil.rmtree(root / "undo-inputs")
    with pytest.raises(RegraftError, match=r"2 failed(.|\n)*no undo record(.|\n)*inputs are wrong or gone"):
        merge(redo_final=True)
    assert (snapshot(root / "checkpoint-9"), snapshot(root / "checkpoint-10")) == before


def test_the_users_edits_and_files_are_kept_aside(merge, root):
    merge(retention={})
    graft = root / "checkpoint-9/residued"
    edit_json(graft / "generation_config.json", temperature=0.3)
    (graft / "README.md").write_text("mine")
    mine = {(graft / name).read_bytes() for name in ("generation_config.json", "README.md")}
    assert merge(redo_final=True) == ["checkpoint-9"]
    verify_output(graft)
    assert mine == {path.read_bytes() for path in graft.parent.glob("residued.edited-*/*")}


@pytest.mark.full
def test_killed_at_any_change_it_loses_nothing_and_the_next_run_finishes(root, family, tmp_path):
    shutil.rmtree(root / "checkpoint-10")
    folder, saved = root / "checkpoint-9", Save.of(root / "checkpoint-9")
    merging = ["merge", root, "--base", family.base, "--instruct", family.instruct, "--cleanup"]
    with Direct() as product:
        product.run(*merging)
        product.run(*merging, "--scale=0.5")
        spare = shutil.copytree(root, tmp_path / "spare")
        for change in itertools.count(1):
            if product.run(*merging, "--scale=0.5", "--redo-final", fault="kill", at=change)[0] is None:
                break
            assert saved.can_be_had_back(root), change
            assert product.run(*merging, "--scale=0.5", "--redo-final")[0] == 0
            assert verify_output(folder / "residued").options.scale == 0.5
            assert len(list(folder.iterdir())) == 2
            assert saved.can_be_had_back(root), change
            shutil.rmtree(root)
            shutil.copytree(spare, root)
    assert change > 30
