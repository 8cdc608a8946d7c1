"""A residual that would count twice, or be subtracted, is refused where the inputs leave no doubt of it."""

import pytest
import torch

from regraft import extract_residual
from tests.support.models import load_whole, moved, rewrite, save, tokenizer, weights


def without_tokenizer(folder):
    for path in (*folder.glob("tokenizer*"), *folder.glob("chat_template*")):
        path.unlink()


@pytest.mark.parametrize("stored", [False, True])
def test_a_checkpoint_trained_from_the_instruct_model_is_refused(family, graft, refused, tmp_path, stored):
    extract_residual(family.base, family.instruct, tmp_path / "ours")
    inputs = {"residual": tmp_path / "ours"} if stored else {}
    save(moved(load_whole(family.instruct), 0.004, 7), family.checkpoint)
    refused("--scale 0.*--allow-unrelated", **inputs)
    assert graft(**inputs, allow_unrelated=True).report.doubtful_lineage


@pytest.mark.parametrize("scales", [{"scale": 0}, {"scale": 0.5, "domain_scale": 0.5}])
def test_scales_that_count_the_residual_once_are_not_refused(family, graft, scales):
    save(moved(load_whole(family.instruct), 0.001, 7), family.checkpoint)
    assert not graft(**scales).report.doubtful_lineage


@pytest.mark.parametrize("bare", [(), ("base",), ("base", "instruct")])
def test_a_swapped_pair_is_refused_by_its_templates_or_its_values(family, graft, refused, bare):
    for role in bare:
        without_tokenizer(family.pair[role])
    swapped = {"base": family.instruct, "instruct": family.base}
    refused("swapped", **swapped)
    assert graft(**swapped, allow_unrelated=True).report.doubtful_lineage


def test_a_swapped_pair_is_refused_beside_a_stored_residual(family, refused):
    refused("model.base and model.instruct", residual=family.residual, base=family.instruct, instruct=family.base)


def test_a_base_with_a_chat_template_is_not_refused_beside_bare_instruct_weights(family, graft, out):
    tokenizer(chat=True).save_pretrained(family.base)
    without_tokenizer(family.instruct)
    graft()
    assert weights(out).keys() == weights(family.checkpoint).keys()


def test_weight_decay_in_both_models_is_not_taken_for_the_residual(family, graft):
    for folder, kept in ((family.instruct, 0.9), (family.checkpoint, 0.8)):
        rewrite(folder, lambda tensors, kept=kept: {name: kept * each for name, each in tensors.items()})
    assert not graft().report.doubtful_lineage


def test_rounding_that_both_models_share_is_not_refused(family, graft, out):
    rounded = {name: each.to(torch.bfloat16) for name, each in weights(family.base).items()}
    for folder in (family.instruct, family.checkpoint):
        rewrite(folder, lambda _: rounded)
    graft()
    assert weights(out).keys() == rounded.keys()


def test_chance_in_training_that_dwarfs_the_residual_is_never_refused(family, graft):
    base = load_whole(family.base)
    save(moved(base, 0.0001, 1), family.instruct, tokenizer(chat=True))
    doubts = []
    for seed in range(2, 14):
        save(moved(base, 0.01, seed), family.checkpoint)
        doubts.append(graft().report.doubtful_lineage)
    assert any(doubts), "no seed came near the limit"


def test_a_graft_that_an_earlier_release_only_warned_of_stays_done(merge, root, family, states, monkeypatch):
    rewrite(root / "checkpoint-9", lambda _: weights(family.instruct))
    with monkeypatch.context() as earlier:
        earlier.setattr("regraft.graft.lineage._FEWEST_FOR_CERTAINTY", 1000)
        merge()
    assert merge() == merge(graft={"allow_unrelated": True}) == merge(retention={"allow_lossy": True}) == []
    assert states(root)["checkpoint-9"] == "final"
