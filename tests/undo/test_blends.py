import json
import shutil

import pytest
import torch

from regraft import extract_residual, graft_checkpoint, verify_output
from tests.support.blends import assert_close, exact_blend
from tests.support.models import (
    add_checkpoint,
    assert_same,
    build,
    load_whole,
    moved,
    rewrite,
    save,
    tokenizer,
    use_architecture,
    weights,
)


@pytest.fixture
def blend(family, tmp_path):
    """The `graft` section of a blend with all that one can have."""

    def make(domain_scale=0.7):
        safety, reasoner = (save(moved(load_whole(family.base), 0.002, n), tmp_path / f"m{n}") for n in (11, 12))
        extract_residual(family.base, reasoner, tmp_path / "reasoning")
        plus = [{"model": safety, "scale": 0.5}, {"residual": tmp_path / "reasoning"}]
        return {"domain_scale": domain_scale, "plus": plus}

    return make


@pytest.mark.full
@pytest.mark.parametrize("domain_scale", [0.7, 1, 0])
@pytest.mark.parametrize("stored", [False, True])
def test_a_blends_record_gives_every_bit_back_and_is_small(merge, family, blend, cli, tmp_path, domain_scale, stored):
    use_architecture(family, build(hidden_size=128, intermediate_size=512, tie_word_embeddings=True))
    root = tmp_path / "large"
    for step in (1, 2):
        rewrite(add_checkpoint(root, family, step), lambda tensors: {name: t.bfloat16() for name, t in tensors.items()})
    before = weights(root / "checkpoint-1")
    model = {"residual": family.residual, **family.pair} if stored else None
    merge(root=root, model=model, graft=blend(domain_scale), retention={})
    (record,) = root.glob("checkpoint-1/residued.undo-*")
    assert json.loads((record / "undo.json").read_text())["format_version"] == 2
    share = (record / "corrections").stat().st_size / (root / "checkpoint-2/model.safetensors").stat().st_size
    assert share < (0.2 if domain_scale else 0.6)
    cli("verify", record)
    cli("ungraft", root / "checkpoint-1", "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), before)


def test_a_further_input_that_has_no_copy_is_named_and_can_be_given(merge, root, blend, cli, tmp_path, family):
    before = weights(root / "checkpoint-9")
    merge(graft=blend(), retention={"undo": "exact"})
    (tmp_path / "m11").rename(tmp_path / "moved")
    ungraft = ["ungraft", root / "checkpoint-9", "--out", tmp_path / "back"]
    shutil.rmtree(root / "undo-inputs")
    assert f"{tmp_path / 'm11'}" in cli("status", root)
    assert f"--plus-model (it was {tmp_path / 'm11'})" in cli(*ungraft, status=1)
    assert "this --residual" in cli(*ungraft, "--residual", family.residual, status=2)
    cli(*ungraft, "--plus-model", tmp_path / "moved")
    assert_same(weights(tmp_path / "back"), before)


def test_without_a_record_a_blend_is_taken_apart_approximately(merge, root, blend, cli, tmp_path):
    before = weights(root / "checkpoint-9")
    merge(graft=blend() | {"save_dtype": "fp32"}, retention={"undo": "none"})
    cli("ungraft", root / "checkpoint-9", "--out", tmp_path / "back", "--approximate")
    torch.testing.assert_close(weights(tmp_path / "back"), before, atol=1e-6, rtol=0)


def test_cleaned_up_checkpoints_are_averaged_like_any_other(merge, root, family, tmp_path):
    checkpoints = sorted(root.glob("checkpoint-*"))
    graft_checkpoint(checkpoints, tmp_path / "before", **family.pair, domain_scale=0.7)
    merge(retention={"undo": "exact"})
    graft_checkpoint(checkpoints, tmp_path / "after", **family.pair, domain_scale=0.7)
    assert_same(weights(tmp_path / "after"), weights(tmp_path / "before"))


def test_a_merge_is_done_until_its_blend_changes(merge, root, family, blend, tmp_path, states):
    settings = blend()
    assert len(merge(graft=settings)) == 3
    expected = exact_blend([root / "checkpoint-9"], family, 0.7, 1, [(tmp_path / "m11", 0.5), (tmp_path / "m12", 1)])
    assert_close(weights(root / "checkpoint-9/residued"), expected)
    assert (merge(graft=settings), set(states(root).values())) == ([], {"grafted"})
    rewrite(tmp_path / "m11", lambda tensors: tensors["lm_head.weight"].mul_(1.01))
    assert set(states(root).values()) == {"pending"}
    assert len(merge(graft=settings)) == len(merge(graft=settings | {"domain_scale": 0.8})) == len(merge()) == 3


def test_one_command_moves_a_finished_run_onto_a_new_instruct_model(flow_here, merge, root, family, blend, tmp_path):
    kept = shutil.copytree(root / "checkpoint-9", tmp_path / "kept")
    merge(graft=blend(), retention={"undo": "exact"})
    newer = save(moved(load_whole(family.base), 0.002, 21), tmp_path / "newer", tokenizer(chat=True))
    rebase = ["merge", root, "--base", family.base, "--instruct", newer, "--redo-final", "--domain-scale", 0.8]
    for folder in (family.instruct, tmp_path / "m11", tmp_path / "reasoning"):
        shutil.rmtree(folder)
    flow_here(*rebase)
    graft_checkpoint(kept, tmp_path / "direct", base=family.base, instruct=newer, domain_scale=0.8)
    assert verify_output(root / "checkpoint-9/residued").inputs["instruct"].location == str(newer)
    assert_same(weights(root / "checkpoint-9/residued"), weights(tmp_path / "direct"))
    flow_here("ungraft", root / "checkpoint-9", "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), weights(kept))
