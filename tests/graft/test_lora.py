import shutil

import pytest

from regraft import graft_checkpoint
from tests.support.blends import assert_close, exact_blend
from tests.support.lora import train_adapter
from tests.support.models import assert_same, build, edit_json, load_whole, use_architecture, weights


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ({"intermediate_size": 150}, {"target_modules": "all-linear"}),
        ({}, {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"], "use_rslora": True}),
        ({}, {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 8}, "alpha_pattern": {"v_proj": 3}}),
        ({"model_type": "gpt2", "tie_word_embeddings": True}, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_an_adapters_graft_is_that_of_pefts_own_merge(family, graft, out, tmp_path, architecture, settings, stored):
    use_architecture(family, build(**architecture))
    merged = train_adapter(family, **settings)
    inputs = {"base": family.base, "residual": family.residual} if stored else family.pair
    assert "LoRA" in graft(**inputs, save_dtype="fp32").report.read_from
    graft_checkpoint(merged, tmp_path / "theirs", **inputs, save_dtype="fp32")
    assert_same(weights(out), weights(tmp_path / "theirs"))
    load_whole(out)


def test_an_adapter_is_blended_as_its_merged_model_is(family, out, tmp_path):
    merged = train_adapter(family, target_modules=["q_proj"])
    graft_checkpoint([family.checkpoint, family.base, family.checkpoint], out, **family.pair, domain_scale=0.7)
    assert_close(weights(out), exact_blend([merged, family.base, merged], family, 0.7))


def test_an_adapter_that_is_no_plain_sum_or_has_no_base_is_refused(family, refused):
    train_adapter(family, target_modules=["q_proj"])
    refused("--base", residual=family.residual)
    edit_json(family.checkpoint / "adapter_config.json", use_dora=True)
    refused("use_dora")


def test_a_run_of_adapters_is_merged_and_cleaned_up(family, merge, root, states):
    train_adapter(family, target_modules=["q_proj"])
    for folder in root.iterdir():
        (folder / "model.safetensors").unlink()
        (folder / "config.json").unlink()
        shutil.copytree(family.checkpoint, folder, dirs_exist_ok=True)
    merge(retention={})
    assert list(states(root).values()) == ["final", "final", "grafted"]
