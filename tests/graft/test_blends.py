import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from regraft import extract_residual, graft_checkpoint, verify_output
from regraft.core.errors import InputError, UsageError
from tests.support.blends import assert_close, exact_blend
from tests.support.models import (
    EMBEDDING,
    MATRIX,
    assert_same,
    build,
    expected_graft,
    load_whole,
    moved,
    resize,
    rewrite,
    save,
    tokenizer,
    use_architecture,
    weights,
)


@pytest.fixture
def sibling(family, tmp_path):
    """Saves another model that was trained from `origin`."""

    def make(name, seed, origin=family.base, dtype=torch.float32):
        return save(moved(load_whole(origin), 0.002, seed).to(dtype), tmp_path / name)

    return make


@pytest.fixture
def reasoning(family, sibling, tmp_path):
    """A model, and its stored residual."""
    model = sibling("reasoner", 12)
    extract_residual(family.base, model, tmp_path / "reasoning")
    return model, tmp_path / "reasoning"


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("count", "domain_scale", "scale", "further"),
    [
        (1, 0.7, 1, ()),
        (3, 1, 1, ()),
        (1, 1, 1, (0.5,)),
        (1, 1, 0.9, (0, -0.3)),
        (3, 0.6, 1.1, (0.5, 0.25)),
        (2, 0, 1, ()),
    ],
)
def test_each_blend_is_what_torch_gives_in_float64(
    family, sibling, reasoning, out, count, domain_scale, scale, further, stored, device
):
    checkpoints = [family.checkpoint, sibling("c2", 3, dtype=torch.bfloat16), sibling("c3", 4)][:count]
    safety = sibling("safety", 11, dtype=torch.float16)
    plus = [
        each | {"scale": share}
        for each, share in zip([{"model": safety}, {"residual": reasoning[1]}], further, strict=False)
    ]
    inputs = {"residual": family.residual, "base": family.base} if stored else family.pair
    expected = exact_blend(checkpoints, family, domain_scale, scale, zip((safety, reasoning[0]), further, strict=False))
    for dtype in ("bf16", "fp32"):
        options = {"scale": scale, "domain_scale": domain_scale, "plus": plus, "save_dtype": dtype, "device": device}
        graft_checkpoint(checkpoints, out, **inputs, **options)
        assert_close(weights(out), expected)
    assert verify_output(out).options.domain_scale == domain_scale
    load_whole(out)


def test_fused_experts_are_blended_with_those_on_disk(family, sibling, out, tmp_path):
    use_architecture(family, build("mixtral", num_local_experts=3))
    second, safety = sibling("c2", 3), sibling("safety", 11)
    expected = exact_blend([family.checkpoint, second], family, 0.7, 1, [(safety, 0.5)])
    for folder in (second, safety):
        state = {name: each.clone() for name, each in load_whole(folder).state_dict().items()}
        assert state.keys() != weights(folder).keys()
        save_file(state, folder / "model.safetensors")
    plus = [{"model": safety, "scale": 0.5}]
    graft_checkpoint([family.checkpoint, second], out, **family.pair, domain_scale=0.7, plus=plus)
    assert_close(weights(out), expected)


def test_with_the_defaults_the_weights_and_the_manifests_format_are_the_plain_ones(family, out):
    graft_checkpoint([family.checkpoint], out, **family.pair, domain_scale=1, plus=[])
    assert_same(weights(out), expected_graft(family.checkpoint, family.base, family.instruct))
    manifest = json.loads((out / "regraft.json").read_text())
    assert (manifest["format_version"], "plus" in manifest["options"]) == (1, False)
    graft_checkpoint(family.checkpoint, out, **family.pair, domain_scale=0.5)
    assert json.loads((out / "regraft.json").read_text())["format_version"] == 2


def test_more_inputs_than_one_buffer_holds_leave_no_seam(family, sibling, out):
    use_architecture(family, build(intermediate_size=17_001, num_hidden_layers=1))
    checkpoints = [sibling(f"c{seed}", seed) for seed in range(3, 11)]
    graft_checkpoint(checkpoints, out, **family.pair, domain_scale=0.8)
    assert_close(weights(out), exact_blend(checkpoints, family, 0.8))


def test_a_rule_keeps_the_plain_mean_or_the_instruct_model_or_sets_only_the_main_scale(family, sibling, out):
    checkpoints, safety = [family.checkpoint, sibling("c2", 3)], sibling("safety", 11)
    rules = [
        {"match": EMBEDDING, "keep": "checkpoint"},
        {"match": "*norm*", "keep": "checkpoint"},
        {"match": "lm_head.*", "keep": "instruct"},
        {"match": MATRIX, "scale": 0.5},
    ]
    graft_checkpoint(checkpoints, out, **family.pair, domain_scale=0.7, plus=[{"model": safety}], rules=rules)
    expected, mean = exact_blend(checkpoints, family, 0.7, 1, [(safety, 1)]), exact_blend(checkpoints, family, 1, 0)
    expected |= {name: mean[name] for name in mean if name == EMBEDDING or "norm" in name}
    expected["lm_head.weight"] = weights(family.instruct)["lm_head.weight"].double()
    expected[MATRIX] = exact_blend(checkpoints, family, 0.7, 0.5, [(safety, 1)])[MATRIX]
    assert_close(weights(out), expected)


def test_a_tensor_with_no_residual_is_still_scaled_towards_the_base(family, out):
    residual = torch.load(family.residual / "adapter_model.bin")
    del residual[EMBEDDING]
    torch.save(residual, family.residual / "adapter_model.bin")
    graft_checkpoint(family.checkpoint, out, residual=family.residual, base=family.base, domain_scale=0.5)
    expected = exact_blend([family.checkpoint], family, 0.5)
    expected[EMBEDDING] = exact_blend([family.checkpoint], family, 0.5, 0)[EMBEDDING]
    assert_close(weights(out), expected)


def test_new_tokens_rows_are_averaged_and_not_scaled_and_a_further_models_own_rows_are_named(family, sibling, out):
    checkpoints, safety = [family.checkpoint, sibling("c2", 3)], sibling("safety", 11)
    expected = exact_blend(checkpoints, family, 0.5, 1, [(safety, 1)])
    for folder in checkpoints:
        resize(folder, 34, tokenizer(added=["<a>", "<b>"]))
    resize(safety, 40, tokenizer())
    manifest = graft_checkpoint(checkpoints, out, **family.pair, domain_scale=0.5, plus=[{"model": safety}])
    for name in (EMBEDDING, "lm_head.weight"):
        own = sum(weights(folder)[name][32:].double() for folder in checkpoints) / 2
        expected[name] = torch.cat([expected[name], own])
    assert_close(weights(out), expected)
    assert any(EMBEDDING in warning and str(safety) in warning for warning in manifest.report.warnings)


def test_the_flags_give_what_the_function_gives(cli, family, sibling, reasoning, out, tmp_path):
    second, safety = sibling("c2", 3), sibling("epoch=1", 11)
    pair = ["--base", family.base, "--instruct", family.instruct]
    further = ["--plus-model", safety, "--plus-residual", f"{reasoning[1]}=0.25", f"--plus-model={safety}=-.5"]
    output = cli("graft", family.checkpoint, second, "--out", out, *pair, "--domain-scale", 0.6, *further)
    expected = exact_blend([family.checkpoint, second], family, 0.6, 1, [(safety, 0.5), (reasoning[0], 0.25)])
    assert_close(weights(out), expected)
    assert "warning" not in output
    assert f"{reasoning[1]}, at scale 0.25" in (out / "merge.log").read_text()


def test_a_flag_that_is_given_twice_warns_and_the_last_one_counts(cli, family, out, config):
    twice = ["--residual", "nowhere", "--scale", 0.5, f"--residual={family.residual}", "--scale", 0.9]
    output = cli("graft", family.checkpoint, "--out", out, *twice)
    assert "--residual is given more than once, and only the last one counts. --plus-residual adds" in output
    assert "--scale is given more than once" in output
    assert verify_output(out).options.scale == 0.9
    assert "--seed is given more than once" in cli("train", config(), "--dry-run", "--seed", 1, "--seed=2")


@pytest.mark.parametrize("stored", [False, True])
def test_a_further_model_that_descends_from_the_instruct_model_is_refused(graft, refused, family, sibling, stored):
    inputs = {"residual": family.residual, "base": family.base} if stored else {}
    safer = sibling("safer", 11, family.instruct)
    refused(f"{safer}.*--plus-residual", **inputs, plus=[{"model": safer}])
    assert graft(**inputs, plus=[{"model": safer}], allow_unrelated=True).report.doubtful_lineage
    assert not graft(**inputs, scale=0.5, plus=[{"model": safer, "scale": 0.5}]).report.doubtful_lineage
    assert not graft(**inputs, plus=[{"model": sibling("other", 11)}]).report.doubtful_lineage


def test_a_blend_that_cannot_be_right_is_refused(refused, family, sibling, reasoning, tmp_path):
    stranger, wider = save(build(seed=5), tmp_path / "stranger"), save(build(hidden_size=64), tmp_path / "wider")
    partial = sibling("partial", 11)
    rewrite(partial, lambda tensors: tensors.pop(MATRIX))
    refused("--base", UsageError, residual=family.residual, domain_scale=0.7)
    refused("--base", UsageError, residual=family.residual, plus=[{"model": reasoning[0]}])
    refused("nan", UsageError, domain_scale=float("nan"))
    refused("`model`.*`residual`", UsageError, plus=[{"model": stranger, "residual": stranger}])
    refused("`model`.*`residual`", UsageError, plus=str(stranger))
    refused("--plus-residual", plus=[{"model": reasoning[1]}])
    refused("--plus-model", plus=[{"residual": reasoning[0]}])
    refused("stranger.*--allow-unrelated", plus=[{"model": stranger}])
    refused("32×64.*wider", plus=[{"model": wider}])
    refused(f"/partial .*{MATRIX}.*--allow-partial", plus=[{"model": partial}])


def test_checkpoints_that_are_not_of_one_run_are_not_averaged(family, sibling, out, tmp_path):
    partial, diverged, renamed = sibling("partial", 3), sibling("diverged", 4), sibling("renamed", 5)
    rewrite(partial, lambda tensors: tensors.pop(MATRIX))
    rewrite(diverged, lambda tensors: tensors[MATRIX].view(-1)[700].fill_(float("nan")))
    (renamed / "tokenizer.json").write_text((renamed / "tokenizer.json").read_text().replace('"w7"', '"other"'))
    graft_checkpoint(family.checkpoint, tmp_path / "grafted", **family.pair)
    for other, cause in (
        (save(build(seed=5), tmp_path / "stranger"), "stranger.*--allow-unrelated"),
        (save(build(hidden_size=64), tmp_path / "wider"), r"wider[\s\S]*32×64"),
        (partial, f"/partial .*{MATRIX}"),
        (diverged, f"diverged/model.safetensors.*{MATRIX}"),
        (renamed, "13.*'other'"),
        (tmp_path / "grafted", "already grafted"),
    ):
        with pytest.raises(InputError, match=cause):
            graft_checkpoint([family.checkpoint, other], out, **family.pair)
        assert not out.exists()


def test_a_blend_is_never_replaced_once_any_of_its_checkpoints_is_gone(family, sibling, out):
    second = sibling("c2", 3)
    graft_checkpoint([family.checkpoint, second], out, **family.pair)
    shutil.rmtree(second)
    with pytest.raises(UsageError, match=f"{second}.*--redo-final"):
        graft_checkpoint(family.checkpoint, out, **family.pair)
