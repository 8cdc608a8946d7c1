import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from regraft import extract_residual, graft_checkpoint, verify_output
from regraft.checkpoints.weights import writer
from tests.support.models import (
    EMBEDDING,
    END_OF_TURN,
    MATRIX,
    assert_same,
    build,
    edit_json,
    expected_graft,
    load_whole,
    rewrite,
    tokenizer,
    weights,
)


def stored_sum(family, dtype=torch.bfloat16):
    residual = torch.load(family.residual / "adapter_model.bin")
    return {name: (tensor + residual[name]).to(dtype) for name, tensor in weights(family.checkpoint).items()}


def test_grafting_the_base_gives_the_instruct_model(family, out):
    graft_checkpoint(family.base, out, **family.pair, save_dtype="fp32")
    assert_same(weights(out), weights(family.instruct))
    assert load_whole(out).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), (" FP16 ", torch.float16), ("fp32", torch.float32)]
)
def test_the_old_scripts_residual_gives_the_old_scripts_values(family, graft, out, name, dtype):
    manifest = graft(residual=family.residual, save_dtype=name)
    assert_same(weights(out), stored_sum(family, dtype))
    assert "--instruct" in manifest.report.warnings[0]


def test_scale_and_rules_apply_by_name_and_the_first_rule_wins(family, graft, out):
    rules = [
        {"match": "*.embed_tokens.*", "keep": "instruct"},
        {"match": MATRIX, "keep": "checkpoint"},
        {"match": "*.mlp.*", "scale": 0.8},
        {"match": "mlp", "scale": 2},
    ]
    manifest = graft(scale=0.5, rules=rules, save_dtype="fp32")
    ours, base, instruct = map(weights, (family.checkpoint, family.base, family.instruct))
    scales = {name: 0.8 if ".mlp." in name else 0.5 for name in ours}
    expected = {
        name: (ours[name] - base[name]) + (s * instruct[name] + (1 - s) * base[name]) for name, s in scales.items()
    }
    assert_same(weights(out), expected | {EMBEDDING: instruct[EMBEDDING], MATRIX: ours[MATRIX]})
    assert ["'mlp'" in warning for warning in manifest.report.warnings] == [True]


def test_an_extracted_residual_carries_the_values_and_the_chat_settings(family, graft, out, tmp_path):
    extract_residual(family.base, family.instruct, tmp_path / "ours")
    assert not graft(residual=tmp_path / "ours").report.warnings
    assert_same(weights(out), stored_sum(family))
    assert load_whole(out).generation_config.eos_token_id == [2, END_OF_TURN]


@pytest.mark.parametrize("form", ["shards", "bin", "bin shards", "no metadata"])
def test_every_way_to_store_the_checkpoint_gives_the_same_graft(family, graft, out, form):
    folder, expected = family.checkpoint, expected_graft(family.checkpoint, **family.pair)
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    (folder / "model.safetensors").unlink()
    if form == "shards":
        build().save_pretrained(folder, state_dict=tensors, max_shard_size="20kB")
    elif form == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    elif form == "no metadata":
        save_file(tensors, folder / "model.safetensors")
    else:
        places = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
        for shard in set(places.values()):
            torch.save({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    graft()
    assert_same(weights(out), expected)
    assert safe_open(out / "model.safetensors", "pt").metadata()["format"] == "pt"


def test_a_large_output_is_sharded_and_loads(family, graft, out, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 10_000)
    graft()
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 2
    assert_same(load_whole(out).state_dict(), expected_graft(family.checkpoint, **family.pair))
    verify_output(out)


def test_a_chat_vector_works(family, graft, out, tmp_path):
    (tmp_path / "vector").mkdir()
    nested = {"chat_vector": torch.load(family.residual / "adapter_model.bin"), "cfg": {"model": "a"}}
    torch.save(nested, tmp_path / "vector/pytorch_model.bin")
    graft(residual=tmp_path / "vector")
    assert_same(weights(out), stored_sum(family))


def test_the_residuals_packages_folder_works_and_its_tokenizer_gives_the_stop_ids(family, graft, out, tmp_path):
    folder = shutil.copytree(family.instruct, tmp_path / "package", ignore=shutil.ignore_patterns("generation*"))
    save_file(torch.load(family.residual / "adapter_model.bin"), folder / "model.safetensors")
    (folder / "config.json").write_text('{"residuals_version": "0.3.2", "base_model_relation": "adapter"}')
    graft(residual=folder)
    assert_same(weights(out), stored_sum(family))
    assert torch.tensor(load_whole(out).generation_config.eos_token_id).eq(END_OF_TURN).any()


def test_a_residual_without_embeddings_head_and_norms_passes_them_through_and_lists_them(family, graft, out):
    path = family.residual / "adapter_model.bin"
    torch.save({name: tensor for name, tensor in torch.load(path).items() if "_proj" in name}, path)
    assert not graft(residual=family.residual, save_dtype="fp32").report.partial
    for name in (EMBEDDING, "lm_head.weight", "model.norm.weight"):
        assert torch.equal(weights(out)[name], weights(family.checkpoint)[name])
        assert name in (out / "merge.log").read_text()


def test_integers_are_copied_and_a_routers_bias_stays_fp32(family, graft, out):
    bias = "model.layers.0.mlp.gate.e_score_correction_bias"
    for number, folder in enumerate((family.base, family.instruct, family.checkpoint)):
        rewrite(folder, lambda t, n=number: t.update({"ids": torch.arange(3) + n, bias: torch.full([4], 1.001 * n)}))
    graft()
    assert weights(out)["ids"].tolist() == [2, 3, 4]
    assert torch.equal(weights(out)[bias], expected_graft(family.checkpoint, **family.pair, dtype=torch.float32)[bias])


def test_fp8_is_widened_with_its_scales(family, graft, out):
    scales = torch.tensor([[1e-3, 2e-3], [3e-3, 4e-3], [5e-3, 6e-3]])
    spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    codes = (weights(family.instruct)[MATRIX] / spread).to(torch.float8_e4m3fn)
    rewrite(family.instruct, lambda t: t.update({MATRIX: codes, f"{MATRIX}_scale_inv": scales}))
    edit_json(family.instruct / "config.json", quantization_config={"weight_block_size": [16, 16]})
    graft(save_dtype="fp32")
    learned = weights(family.checkpoint)[MATRIX] - weights(family.base)[MATRIX]
    assert torch.equal(weights(out)[MATRIX], learned + codes.float() * spread)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_rows_past_the_bases_vocabulary_in_the_packages_residual_are_the_instruct_models(family, graft, out, file):
    instruct = load_whole(family.instruct)
    instruct.resize_token_embeddings(34, mean_resizing=False)
    residual = torch.load(family.residual / "adapter_model.bin")
    for name in (EMBEDDING, "lm_head.weight"):
        residual[name] = torch.cat([residual[name], instruct.state_dict()[name][32:]])
    (family.residual / "adapter_model.bin").unlink()
    (save_file if file.endswith("safetensors") else torch.save)(residual, family.residual / file)
    (family.residual / "config.json").write_text('{"residuals_version": "0.3.2"}')
    tokenizer(chat=True, added=["<|tool|>", "<|end|>"], eos="<|end|>").save_pretrained(family.residual)
    graft(residual=family.residual, save_dtype="fp32")
    grafted = load_whole(out)
    assert torch.equal(grafted.state_dict()[EMBEDDING][32:], instruct.state_dict()[EMBEDDING][32:])
    assert 33 in grafted.generation_config.eos_token_id


def test_a_residual_with_no_chat_settings_says_that_the_instruct_model_would_add_them(family, graft):
    assert "--instruct" in graft(residual=family.residual).report.warnings[0]
    assert not graft(residual=family.residual, instruct=family.instruct).report.warnings
