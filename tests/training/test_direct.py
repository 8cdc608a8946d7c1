"""Training the instruct model directly, by naming it as the base too."""

import json

import pytest
import torch

from regraft import RegraftError, extract_residual, graft_checkpoint
from tests.support.models import add_checkpoint, assert_same, load_whole, weights


@pytest.mark.full
def test_the_whole_flow_runs_and_a_cleaned_up_checkpoint_comes_back(flow_here, cli, config, family, states, tmp_path):
    root, scored = tmp_path / "out", json.dumps({"quick": True, "gate": {}, "domain": str(tmp_path / "held-out.txt")})
    (tmp_path / "held-out.txt").write_text("w1 w2 w3 w4 w5 w6 w7 w8")
    settings = [f"model.base={family.instruct}", "graft.save_dtype=fp32", f"evaluate={scored}"]
    output = flow_here("run", config(*settings, "tune={trials: 2, keep: 0, keep_gain: 0}"))
    assert "residual is zero" not in output
    load_whole(root / "best")
    torch.testing.assert_close(weights(root / "checkpoint-2/residued"), before := weights(root / "checkpoint-2"))
    cli("chat", root, "--domain-scale", 0.5, "-p", "w1")
    flow_here("merge", root, "--cleanup")
    assert states(root)["checkpoint-2"] == "final"
    cli("ungraft", root / "checkpoint-2", "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), before)


def test_one_model_as_both_is_refused_for_checkpoints_that_regraft_did_not_train(flow_here, cli, family, tmp_path):
    (root := tmp_path / "theirs").mkdir()
    add_checkpoint(root, family, 1)
    flow_here("merge", root, "--base", family.base, "--instruct", family.base, status=2)
    as_both = ("--base", family.instruct, "--instruct", family.instruct)
    assert "both the base and the instruct model" in cli("chat", root / "checkpoint-1", *as_both, "-p", "w1", status=2)
    with pytest.raises(RegraftError, match="both the base and the instruct model"):
        graft_checkpoint(root / "checkpoint-1", tmp_path / "graft", base=family.base, instruct=family.base)
    with pytest.raises(RegraftError, match="both the base and the instruct model"):
        extract_residual(base=family.base, instruct=family.base, out=tmp_path / "residual")
    assert not (root / "checkpoint-1/residued").exists()
