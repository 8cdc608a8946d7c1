import json
import os
import shutil
from functools import cache

import pytest
import torch

from regraft import extract_residual, graft_checkpoint, verify_output
from regraft.checkpoints.weights import kernel, writer
from regraft.checkpoints.weights.jit import Jit
from regraft.core.errors import UsageError
from regraft.graft.undo.record import CORRECTIONS, RECORD, TENSORS, records_of
from tests.support.lora import train_adapter
from tests.support.models import (
    MATRIX,
    add_checkpoint,
    assert_same,
    build,
    edit_json,
    flip_byte,
    load_whole,
    resize,
    rewrite,
    snapshot,
    tokenizer,
    use_architecture,
    weights,
)
from tests.support.oracle import are_same, rounded


@pytest.fixture
def cleaned(cli, family, tmp_path):
    """Makes the family's checkpoint one of a run, grafts it and cleans it up. Returns its folder."""

    def run(*settings, **options):
        folder = shutil.copytree(family.checkpoint, tmp_path / "run/checkpoint-1")
        (folder / "trainer_state.json").write_text('{"global_step": 1}')
        successor = shutil.copytree(folder, folder.with_name("checkpoint-2"), copy_function=shutil.copyfile)
        edit_json(successor / "trainer_state.json", global_step=2)
        graft_checkpoint(folder, folder / "residued", **({} if "residual" in options else family.pair) | options)
        cli("clean", folder.parent, *(f"--set=retention.{each}" for each in settings))
        assert not (folder / "trainer_state.json").exists()
        return folder

    return run


@pytest.fixture
def refused(cli, tmp_path):
    def run(cause, *arguments, status=1):
        before = snapshot(tmp_path), sorted(tmp_path.iterdir())
        assert cause in cli("ungraft", *arguments, "--out", tmp_path / "back", status=status)
        assert (snapshot(tmp_path), sorted(tmp_path.iterdir())) == before

    return run


def cast(folder, dtype):
    rewrite(folder, lambda tensors: {name: each.to(dtype) for name, each in tensors.items()})


def corrections_size(folder):
    return (records_of(folder / "residued")[0] / CORRECTIONS).stat().st_size


@pytest.mark.parametrize("undo", ["rounded", "exact"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_weights_come_back_as_the_setting_promises(cleaned, ungraft, family, tmp_path, dtype, undo):
    cast(family.checkpoint, dtype)
    saved, small = weights(family.checkpoint), snapshot(family.checkpoint)
    assert are_same(ungraft(cleaned(f"undo={undo}")), saved if undo == "exact" else rounded(saved))
    del small["model.safetensors"]
    assert {**small, "trainer_state.json": b'{"global_step": 1}'}.items() <= snapshot(tmp_path / "back").items()
    verify_output(tmp_path / "back")
    load_whole(tmp_path / "back")


@pytest.mark.parametrize(
    "options",
    [
        {"rules": [{"match": "*.mlp.*", "keep": "instruct"}, {"match": "*embed*", "keep": "checkpoint"}]},
        {"rules": [{"match": "*_proj.*", "scale": 0.3}], "special_token_rows": "instruct", "save_dtype": "fp16"},
        {"scale": 80},
        {"scale": 0.7, "save_dtype": "fp32"},
    ],
)
def test_no_rule_or_scale_loses_a_trained_value(cleaned, ungraft, family, options):
    assert are_same(ungraft(cleaned("undo=exact", **options)), weights(family.checkpoint))


def test_nan_that_a_rule_kept_out_of_the_graft_comes_back_as_it_was(ungraft, family, cli, tmp_path):
    folder = add_checkpoint(tmp_path / "run", family, 1)
    rewrite(folder, lambda tensors: tensors[MATRIX].view(torch.int32)[0, :1].fill_(0x7FFFFFFF))
    saved = weights(folder)
    graft_checkpoint(folder, folder / "residued", **family.pair, rules=[{"match": MATRIX, "keep": "instruct"}])
    graft_checkpoint(newer := add_checkpoint(folder.parent, family, 2), newer / "residued", **family.pair)
    cli("clean", folder.parent, "--set=retention.undo=rounded")
    assert are_same(ungraft(folder), rounded(saved))


def test_a_residual_that_was_simply_wrong_is_undone(cleaned, ungraft, family):
    path = family.residual / "adapter_model.bin"
    torch.save({name: 0.005 * torch.randn_like(each) for name, each in torch.load(path).items()}, path)
    assert are_same(ungraft(cleaned("undo=exact", residual=family.residual)), weights(family.checkpoint))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("grown", ["checkpoint", "instruct"])
def test_a_grown_vocabulary_comes_back_at_the_checkpoints_size(cleaned, ungraft, family, tmp_path, grown, stored):
    resize(getattr(family, grown), 40, tokenizer(chat=grown == "instruct", added=["<gene>"]))
    extract_residual(**family.pair, out=tmp_path / "stored")
    folder = cleaned("undo=exact", **{"residual": tmp_path / "stored"} if stored else {})
    assert are_same(ungraft(folder), weights(family.checkpoint))


def test_shards_blocks_ties_and_other_dtypes_leave_no_seam(cleaned, ungraft, family, monkeypatch, tmp_path):
    use_architecture(family, build(vocab_size=40_001, tie_word_embeddings=True))
    extras = {"steps": torch.tensor(7), "model.flags": torch.rand(9) < 0.5, "empty": torch.zeros(0).half()}
    extras |= {"model.norm.zeros": torch.tensor([0.0, -0.0]).double()}
    cast(family.checkpoint, torch.bfloat16)
    rewrite(family.checkpoint, lambda t: t | extras | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    monkeypatch.setattr(writer, "SHARD_BYTES", 2_000_000)
    assert are_same(ungraft(folder := cleaned()), weights(family.checkpoint))
    assert len(list(tmp_path.glob("back/model-*"))) > 1
    assert corrections_size(folder) < 0.15 * (family.checkpoint / "model.safetensors").stat().st_size


def test_fused_experts_come_back_under_their_own_names_and_the_routers_in_fp32(cleaned, ungraft, family):
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 64, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    use_architecture(family, build("glm4_moe", **sizes))
    model = load_whole(family.checkpoint)
    in_memory = {f"module.{name}": each.clone() for name, each in model.state_dict().items()}
    rewrite(family.checkpoint, lambda _: in_memory)
    declared = tuple(model._keep_in_fp32_modules_strict)  # transformers 5.17 names only the routers' biases.
    routers = {name: each for name, each in in_memory.items() if name.endswith(declared)}
    assert routers
    assert are_same(ungraft(folder := cleaned("undo=rounded")), rounded(in_memory) | routers)
    assert corrections_size(folder) < 0.1 * (family.checkpoint / "model.safetensors").stat().st_size


def test_a_lora_adapter_is_kept_whole_and_is_an_input_again(cleaned, cli, family, tmp_path):
    train_adapter(family, target_modules=["q_proj"])
    folder = cleaned()
    cli("ungraft", folder, "--out", tmp_path / "back")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        assert (tmp_path / "back" / name).read_bytes() == (family.checkpoint / name).read_bytes()
    graft_checkpoint(folder, tmp_path / "again", **family.pair)
    assert_same(weights(tmp_path / "again"), weights(folder / "residued"))


@pytest.mark.full
def test_a_cleaned_up_checkpoint_is_grafted_and_scored_like_any_other(cleaned, cli, family, tmp_path):
    (family.checkpoint / "model-ema-0.999.safetensors").write_bytes((family.base / "model.safetensors").read_bytes())
    folder = cleaned("undo=exact")
    os.utime(folder / "model-ema-0.999.safetensors")  # As a copy that keeps no times leaves it.
    newer = shutil.copytree(family.instruct, tmp_path / "newer")
    rewrite(newer, lambda tensors: tensors[MATRIX].mul_(1.1))
    for source, out in ((folder, "ours"), (folder, "ours"), (family.checkpoint, "theirs")):
        graft_checkpoint(source, tmp_path / out, base=family.base, instruct=newer, scale=0.5)
    assert_same(weights(tmp_path / "ours"), weights(tmp_path / "theirs"))
    with pytest.raises(UsageError, match="--redo-final"):
        graft_checkpoint(folder, folder / "residued", **family.pair, scale=0.5)
    flags = ("--quick", "--json", "--device=cpu", "--template-from", family.instruct)
    output = cli("evaluate", folder, family.checkpoint, *flags)
    ours, theirs = json.JSONDecoder().raw_decode(output)[0]
    assert ours["metrics"] == theirs["metrics"]


def test_the_hash_decides_which_inputs_are_the_right_ones(cleaned, ungraft, refused, family, tmp_path, cli):
    saved, folder = weights(family.checkpoint), cleaned()
    extract_residual(**family.pair, out=tmp_path / "stored")
    other = shutil.copytree(family.instruct, tmp_path / "other")
    rewrite(other, lambda tensors: tensors[MATRIX][3, 3].add_(0.01))
    refused(str(other), folder, "--instruct", other)
    load_whole(family.base).save_pretrained(tmp_path / "downloaded again", max_shard_size="20KB")
    shutil.rmtree(family.base)
    shutil.rmtree(folder.parent / "undo-inputs")
    refused(f"--base (it was {family.base})", folder)
    assert str(family.base) in cli("status", folder.parent)
    folder = folder.parent.rename(tmp_path / "moved") / folder.name
    assert are_same(ungraft(folder, "--base", tmp_path / "downloaded again"), saved)
    assert are_same(ungraft(folder / "residued", "--residual", tmp_path / "stored"), saved)


@pytest.mark.parametrize("name", [CORRECTIONS, TENSORS, RECORD, "files/config.json", "../residued/model.safetensors"])
def test_a_flipped_bit_is_named_and_nothing_is_written(cleaned, refused, cli, name):
    (record,) = records_of((folder := cleaned()) / "residued")
    cli("verify", record)
    flip_byte(record / name, -40 if name.endswith("safetensors") else 20)
    refused(name.removeprefix("../residued/"), folder)
    cli("verify", record, status=1)


def test_a_record_of_a_later_release_asks_for_an_upgrade(cleaned, refused, states):
    (record,) = records_of((folder := cleaned()) / "residued")
    assert json.loads((record / RECORD).read_text())["format_version"] == 1
    edit_json(record / RECORD, format_version=99)
    refused("Upgrade", folder)
    assert states(folder.parent)[folder.name] == "refused"


def test_the_weights_outlast_a_damaged_manifest(cleaned, ungraft, family):
    flip_byte((folder := cleaned()) / "residued/regraft.json", 40)
    assert are_same(ungraft(folder), weights(family.checkpoint))


def test_with_no_record_only_a_flag_gives_the_approximate_weights(cleaned, ungraft, refused, family, cli, tmp_path):
    folder = cleaned("undo=none", scale=0.5)
    assert [path.name for path in folder.iterdir()] == ["residued"]
    refused("--approximate", folder)
    assert "--approximate" in cli("graft", folder, "--out", tmp_path / "out", "--residual", family.residual, status=1)
    torch.testing.assert_close(
        ungraft(folder, "--approximate"), rounded(weights(family.checkpoint)), atol=2e-4, rtol=0.01
    )


def test_it_refuses_what_is_not_cleaned_up_and_never_writes_over_its_own_parts(cleaned, refused, cli):
    folder = cleaned()
    refused("is not cleaned up", folder.with_name("checkpoint-2"))
    before = snapshot(folder)
    for out in (
        folder.parent,
        folder,
        folder / "residued",
        folder / "residued/inside",
        *records_of(folder / "residued"),
    ):
        cli("ungraft", folder, "--out", out, status=2)
    assert snapshot(folder) == before


def test_a_kernel_that_predicts_wrongly_deletes_nothing(root, family, cli, monkeypatch):
    for name in ("checkpoint-9", "checkpoint-100"):
        graft_checkpoint(root / name, root / name / "residued", **family.pair)
    before, right = snapshot(root), kernel._arithmetic

    def wrong(formula, *others):
        return right(formula, *others).replace("fsub", "fadd" if formula is kernel.Formula.BLEND else "fsub")

    monkeypatch.setattr(kernel, "_arithmetic", wrong)
    monkeypatch.setattr(kernel, "shared_jit", cache(Jit))  # The shared compiler may hold the right kernel already.
    cli("clean", root, status=1)
    assert before.items() <= snapshot(root).items()
    assert not list(root.glob("*/residued.undo-*"))


def test_a_new_save_in_a_cleaned_up_folder_loses_neither(merge, root, family, ungraft):
    first = weights(root / "checkpoint-9")
    merge(retention={})
    draft = add_checkpoint(root.parent / "draft", family, 9)
    rewrite(draft, lambda tensors: tensors[MATRIX].mul_(1.01))
    shutil.copytree(draft, root / "checkpoint-9", dirs_exist_ok=True)
    with pytest.raises(UsageError, match="--redo-final"):
        graft_checkpoint(root / "checkpoint-9", root / "checkpoint-9/residued", **family.pair)
    add_checkpoint(root, family, 200)
    merge(retention={})
    assert are_same(ungraft(root / "checkpoint-9"), weights(draft))
    shutil.rmtree(root.parent / "back")
    assert are_same(ungraft(root / "checkpoint-9/residued.old-1"), first)
