import json
import re

import pytest
import torch
from transformers import AutoTokenizer

from regraft import extract_residual
from tests.support.models import (
    EMBEDDING,
    END_OF_TURN,
    TEMPLATE,
    edit_json,
    load_whole,
    resize,
    rewrite,
    tokenizer,
    weights,
)


def test_the_output_has_the_instruct_models_template_stop_ids_and_cache_setting(family, graft, out):
    (family.checkpoint / "generation_config.json").unlink()
    edit_json(family.checkpoint / "config.json", use_cache=False)
    graft()
    model, words = load_whole(out), AutoTokenizer.from_pretrained(out)
    assert model.generation_config.eos_token_id == [2, END_OF_TURN]
    assert model.config.use_cache
    assert (words.eos_token, words.chat_template) == ("<|im_end|>", TEMPLATE)


@pytest.mark.parametrize(("side", "theta"), [("checkpoint", 1e4), ("instruct", 1e6)])
def test_differing_rope_is_warned_of_and_a_setting_chooses(family, graft, out, side, theta):
    edit_json(family.instruct / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    assert "rope_theta" in graft(rope=side).report.warnings[0]
    assert load_whole(out).config.rope_parameters["rope_theta"] == theta
    assert json.loads((out / "regraft.json").read_text())["report"]["rope"]["written"] == side


def test_a_drifted_end_of_turn_row_is_reported_and_can_be_taken_from_the_instruct_model(family, graft, out):
    rewrite(family.checkpoint, lambda t: t[EMBEDDING][END_OF_TURN].add_(0.05))
    assert re.search(r"<\|im_end\|>.*--special-token-rows", graft().report.warnings[0])
    graft(special_token_rows="instruct", save_dtype="fp32")
    same = (weights(out)[EMBEDDING] == weights(family.instruct)[EMBEDDING]).all(1)
    assert same[END_OF_TURN]
    assert not same[END_OF_TURN + 1 :].any()


def test_rows_that_the_checkpoint_added_are_kept_with_their_tokens(family, graft, out):
    resize(family.checkpoint, 40, tokenizer(added=["<gene>"]))
    assert graft(save_dtype="fp32").report.partly_grafted[EMBEDDING] == "32 rows grafted, 8 rows kept"
    ours, base, instruct = (weights(folder)[EMBEDDING] for folder in (family.checkpoint, family.base, family.instruct))
    assert torch.equal(load_whole(out).state_dict()[EMBEDDING], torch.cat([ours[:32] - base + instruct, ours[32:]]))
    assert AutoTokenizer.from_pretrained(out).encode("<gene> <|im_end|>") == [32, END_OF_TURN]


@pytest.mark.parametrize("stored", [False, True])
def test_the_output_grows_to_take_the_instruct_models_end_of_turn_token(family, graft, out, tmp_path, stored):
    resize(family.instruct, 34, tokenizer(chat=True, added=["<go>", "<eot>"], eos="<eot>"))
    edit_json(family.instruct / "generation_config.json", eos_token_id=33)
    extract_residual(family.base, family.instruct, tmp_path / "ours")
    graft(save_dtype="fp32", **({"residual": tmp_path / "ours"} if stored else {}))
    model = load_whole(out)
    assert model.config.vocab_size == len(AutoTokenizer.from_pretrained(out)) == 34
    assert model.generation_config.eos_token_id == 33
    assert torch.equal(model.lm_head.weight[32:], weights(family.instruct)["lm_head.weight"][32:])


def test_one_id_for_two_tokens_is_refused_naming_both(family, refused):
    resize(family.checkpoint, 33, tokenizer(added=["<gene>"]))
    resize(family.instruct, 33, tokenizer(chat=True, added=["<tool>"]))
    refused("32.*'<gene>'.*'<tool>'")
