import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from regraft import extract_residual, graft_checkpoint
from regraft.checkpoints.weights.blocks import record_of_file
from regraft.graft.config.comparing import differences
from regraft.graft.config.spelling import for_both_versions, plain_copy
from regraft.graft.manifest import read_manifest
from tests.support.architectures import CAUSAL, OTHERS, tiny
from tests.support.commands import REPOSITORY
from tests.support.lora import train_adapter
from tests.support.models import (
    EMBEDDING,
    SIZES,
    build,
    edit_json,
    load_whole,
    make_family,
    moved,
    rewrite,
    save,
    use_architecture,
    weights,
)

THETA = {"rope_type": "default", "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 300.0, "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "head_dim": 8}
BY_LAYER = {"sliding_attention": THETA, "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0}}
POSITIONS = {
    "llama": {"rope_parameters": LLAMA_3},
    "mistral": {"rope_parameters": THETA},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"rope_parameters": THETA},
    "qwen3_moe": {"rope_parameters": THETA},
    "mixtral": {"rope_parameters": THETA},
    "gemma2": {"rope_parameters": THETA},
    "gemma3_text": {"rope_parameters": BY_LAYER, **WINDOWS},
    "olmo2": {"rope_parameters": THETA},
    "olmo3": {"rope_parameters": {"sliding_attention": THETA, "full_attention": YARN}, **WINDOWS},
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 16},
    "gpt_neox": {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}},
    "glm4_moe": {"rope_parameters": THETA | {"partial_rotary_factor": 1.0}},
    "deepseek_v3": {"rope_parameters": YARN},
    "mamba2": {},
    "gpt2": {},
}


def with_positions(model_type):
    settings = CAUSAL.get(model_type, {}) | json.loads(json.dumps(POSITIONS[model_type]))
    return build(model_type, initializer_range=0.2, **settings)  # Attention is then sharp enough for theta to show.


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.full
def test_transformers_4_and_5_give_the_same_logits_and_tokens(tmp_path):
    grafts = []
    for model_type in POSITIONS:
        family = make_family(tmp_path / model_type, with_positions(model_type))
        edit_json(family.instruct / "tokenizer_config.json", extra_special_tokens=["<|user|>", "<|assistant|>"])
        named = config_in(family.checkpoint)["architectures"][0]
        edit_json(family.checkpoint / "config.json", architectures=[f"FSDP{named}"])
        if model_type == "llama":  # A head of its own, in a config that says it is tied.
            rewrite(family.checkpoint, lambda t: t | {"lm_head.weight": t[EMBEDDING] + 0.01 * torch.randn(32, 32)})
        grafts.append(tmp_path / model_type / "graft")
        graft_checkpoint(family.checkpoint, grafts[-1], **family.pair, save_dtype="fp32")
    as_saved = shutil.copytree(tmp_path / "mistral/graft", tmp_path / "as-saved")
    shutil.copy(tmp_path / "mistral/base/config.json", as_saved)
    script, older = REPOSITORY / "tests/support/load_in_4.py", {"PYTHONPATH": str(REPOSITORY / ".venv/transformers4")}
    subprocess.run([sys.executable, "-P", script, *grafts, as_saved], env=os.environ | older, check=True)

    def read_alike(folder):
        theirs, words = torch.load(f"{folder}.pt"), transformers.AutoTokenizer.from_pretrained(folder)
        chat = words.apply_chat_template([{"role": "user", "content": "w1 w2"}], add_generation_prompt=True)
        assert theirs["loading"] == [], folder
        if type(words) is transformers.PreTrainedTokenizerFast:  # Some types have a class that our toy does not fit.
            assert (theirs["chat"], theirs["special"]) == (chat["input_ids"], sorted(words.all_special_tokens)), folder
        with torch.no_grad():
            ours = load_whole(folder).eval()(input_ids=torch.arange(48)[None] % 32, use_cache=False).logits
        return torch.allclose(ours, theirs["logits"], atol=1e-3)

    assert [each.parent.name for each in grafts if not read_alike(each)] == []
    assert not read_alike(as_saved)


@pytest.mark.parametrize("model_type", POSITIONS)
def test_the_second_spelling_changes_nothing_in_transformers_5(model_type):
    config = with_positions(model_type).config
    saved = json.loads(config.to_json_string())
    both = for_both_versions(saved)
    before, after = (getattr(config.from_dict(plain_copy(each)), "rope_parameters", {}) for each in (saved, both))
    assert {**after, "type": None} == {**before, "type": None}
    assert for_both_versions(both) == both
    assert differences(saved, both) == {}
    assert differences(saved, {key: value for key, value in both.items() if key != "rope_parameters"}) == {}


def test_a_config_of_transformers_5_gains_the_older_spelling_and_loses_the_wrappers_name(family, graft, out):
    edit_json(family.checkpoint / "config.json", rope_parameters=YARN, architectures=["FSDPLlamaForCausalLM"])
    edit_json(family.instruct / "tokenizer_config.json", extra_special_tokens=["<|user|>"], vocab_file="/gone/v.json")
    graft()
    config, words = config_in(out), json.loads((out / "tokenizer_config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (300.0, 4.0)
    assert config["architectures"] == ["LlamaForCausalLM"]
    assert (words["additional_special_tokens"], words["tokenizer_class"]) == (["<|user|>"], "PreTrainedTokenizerFast")
    assert not {"extra_special_tokens", "vocab_file"} & words.keys()


def test_real_differences_are_reported_with_what_was_taken_and_spellings_are_not(family, graft, out):
    older = {key: value for key, value in config_in(family.instruct).items() if key != "rope_parameters"}
    for key in ("head_dim", "mlp_bias", "hidden_act", "dtype", "pad_token_id"):
        del older[key]
    older |= {"rope_theta": 10000, "rope_scaling": None, "torch_dtype": "bfloat16", "is_llama_config": True}
    (family.instruct / "config.json").write_text(json.dumps(older))
    report = graft().report
    assert (report.warnings, report.settings) == ([], {"eos_token_id": {"checkpoint": 2, "instruct": 5, "written": 5}})

    edit_json(family.instruct / "config.json", rms_norm_eps=1e-3)
    edit_json(family.checkpoint / "config.json", hidden_act="gelu")
    report = graft().report
    assert report.settings["hidden_act"] == {"checkpoint": "gelu", "instruct": "silu", "written": "gelu"}
    assert report.settings["rms_norm_eps"] == {"checkpoint": 1e-6, "instruct": 0.001, "written": 1e-6}
    assert "rms_norm_eps" in report.warnings[0]
    assert "eos_token_id: 2 in the checkpoint, 5 in the instruct model; written: 5" in (out / "merge.log").read_text()


def test_the_same_scaling_with_another_factor_or_none_is_a_difference():
    llama = {"model_type": "llama", "rope_theta": 300}
    scaled = llama | {"rope_scaling": {"type": "linear", "factor": 2}}
    assert differences(scaled, {"model_type": "llama", "rope_parameters": BY_LAYER["full_attention"]}) == {
        "rope_theta": (300, 900)
    }
    assert differences(llama, scaled) == {"factor": (None, 2), "rope_type": (None, "linear")}
    assert differences(llama, {"model_type": "llama"}) == {"rope_theta": (300, 10_000)}


def test_a_head_of_its_own_unties_the_config(family, graft, out):
    use_architecture(family, build(tie_word_embeddings=True))
    rewrite(family.checkpoint, lambda t: t | {"lm_head.weight": t[EMBEDDING] * 1.01})
    graft(save_dtype="fp32")
    assert config_in(out)["tie_word_embeddings"] is False
    assert torch.equal(load_whole(out).lm_head.weight, weights(out)["lm_head.weight"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("saved", [["embed_tokens", "lm_head"], ["lm_head"], ["embed_tokens"]])
def test_an_adapter_that_trained_a_tied_matrix_whole_is_grafted_untied(family, graft, out, saved):
    use_architecture(family, build(tie_word_embeddings=True))
    train_adapter(family, target_modules=["q_proj"], modules_to_save=saved)
    graft(save_dtype="fp32")
    base, instruct = (weights(folder)[EMBEDDING] for folder in family.pair.values())
    trained, model = weights(family.checkpoint), load_whole(out)
    assert model.config.tie_word_embeddings is False
    for name in (EMBEDDING, "lm_head.weight"):
        assert torch.equal(model.state_dict()[name], trained.get(f"base_model.model.{name}", base) - base + instruct)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("architecture", ["Qwen3_5", "Gemma3"])
def test_a_multimodal_pair_and_a_text_checkpoint_give_a_text_model(tmp_path, out, cli, architecture, stored):
    family = make_family(tmp_path, whole := tiny(architecture))
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    shutil.rmtree(family.checkpoint)
    save(moved(text, 0.001, 2), family.checkpoint)
    (family.instruct / "preprocessor_config.json").write_text("{}")
    extract_residual(family.base, family.instruct, tmp_path / "ours")
    report = graft_checkpoint(
        family.checkpoint, out, **{"residual": tmp_path / "ours"} if stored else family.pair
    ).report
    assert weights(out).keys() == weights(family.checkpoint).keys()
    assert report.dropped
    assert not report.warnings
    assert not (out / "preprocessor_config.json").exists()
    assert load_whole(out).config.vocab_size == OTHERS[architecture]["text_config"]["vocab_size"] == SIZES["vocab_size"]
    cli("verify", out)


@pytest.mark.parametrize("stored", [False, True])
def test_code_that_is_named_comes_from_any_input_or_is_no_longer_named(family, graft, out, tmp_path, stored):
    edit_json(family.checkpoint / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModel": "lost.Model"})
    edit_json(family.instruct / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Words", None]})
    for name in ("own.py", "words.py", "helper.py"):
        (family.instruct / name).write_text("raise SystemExit")
    (family.checkpoint / "zero_to_fp32.py").touch()
    extract_residual(family.base, family.instruct, tmp_path / "ours")
    (warning,) = graft(**{"residual": tmp_path / "ours"} if stored else {}).report.warnings
    assert "lost.py" in warning
    assert sorted(path.name for path in out.glob("*.py")) == ["helper.py", "own.py", "words.py"]
    assert config_in(out)["auto_map"] == {"AutoConfig": "own.Config"}


def test_a_renamed_token_is_handled_the_same_from_a_stored_residual(family, graft, out, tmp_path):
    for path in family.instruct.glob("*"):
        if path.name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            path.write_text(path.read_text().replace("<|user|>", "<|human|>"))
    extract_residual(family.base, family.instruct, tmp_path / "ours")
    from_pair, from_stored = graft().files, graft(residual=tmp_path / "ours").files
    assert all(from_pair[name] == from_stored[name] for name in ("tokenizer.json", "tokenizer_config.json"))
    assert transformers.AutoTokenizer.from_pretrained(out).encode("<|human|>") == [3]


@pytest.mark.parametrize(
    ("change", "flaw"),
    [
        ({"rope_theta": 5.0}, "do not read its rope_theta alike"),
        ({"architectures": ["FSDPLlamaForCausalLM"]}, "its architectures"),
        ({"tie_word_embeddings": True}, "drops the head"),
        ({"vocab_size": 33}, "32 rows"),
        ({"num_hidden_layers": 3}, "2 are stored"),
        ({"vision_config": {"depth": 1}}, "vision tower"),
        ({"auto_map": {"AutoConfig": "own.Config"}}, "own.py"),
    ],
)
def test_verify_fails_for_a_flawed_config_and_only_warns_in_the_first_releases_graft(graft, out, cli, change, flaw):
    graft()
    edit_json(out / "config.json", **change)
    manifest = read_manifest(out)
    manifest = replace(manifest, files=manifest.files | {"config.json": record_of_file(out / "config.json")})
    (out / "regraft.json").write_bytes(manifest.to_bytes())
    assert flaw in cli("verify", out, status=1)
    manifest.report.settings = None
    (out / "regraft.json").write_bytes(manifest.to_bytes())
    assert flaw in cli("verify", out)
