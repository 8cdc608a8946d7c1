import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import save_file

from regraft import graft_checkpoint
from regraft.checkpoints.weights.compute import NotFiniteError
from regraft.core.errors import TransientError, UsageError
from tests.support.models import MATRIX, build, rewrite, save


def test_another_model_size(family, refused):
    save(build(hidden_size=64), family.checkpoint)
    refused("32×64.*32×32")


def test_another_model_of_the_same_size(family, refused):
    save(build(seed=9), family.checkpoint)
    refused(f"{family.checkpoint}.*--allow-unrelated")


def test_only_vocabulary_tensors_may_differ_in_rows(family, refused):
    rewrite(family.checkpoint, lambda t: t.update({"model.norm.weight": torch.ones(40)}))
    refused("model.norm.weight.*40")


@pytest.mark.parametrize("lacking", ["residual", "checkpoint"])
def test_a_half_graft_unless_it_is_allowed(family, graft, refused, lacking):
    path = family.residual / "adapter_model.bin"
    if lacking == "residual":
        torch.save({name: tensor for name, tensor in torch.load(path).items() if name != MATRIX}, path)
    else:
        rewrite(family.checkpoint, lambda t: t.pop(MATRIX))
    refused(f"{MATRIX}.*--allow-partial", residual=family.residual)
    assert graft(residual=family.residual, allow_partial=True).report.partial


def test_a_residual_that_matches_nothing_even_if_partial_is_allowed(family, refused):
    torch.save({"other.weight": torch.ones(2, 2)}, family.residual / "adapter_model.bin")
    refused("no tensor would get a residual", residual=family.residual, allow_partial=True)


def test_a_lora_adapter_as_the_residual(family, refused):
    save_file(
        {"base_model.model.up_proj.lora_A.weight": torch.ones(2, 32)}, family.residual / "adapter_model.safetensors"
    )
    refused("up_proj.lora_A.*regraft extract", residual=family.residual)


def test_a_whole_model_as_the_residual(family, refused):
    refused(f"{family.instruct}.*--instruct.*--base", residual=family.instruct)


def test_a_second_graft_even_without_the_manifest(family, refused, tmp_path):
    graft_checkpoint(family.checkpoint, tmp_path / "first", **family.pair)
    shutil.copy(tmp_path / "first/model.safetensors", family.checkpoint)
    refused("already grafted")


def test_a_truncated_checkpoint(family, refused):
    path = family.checkpoint / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    refused("checkpoint/model.safetensors.*truncated")


def test_a_missing_shard(family, refused):
    (family.checkpoint / "model.safetensors").unlink()
    build().save_pretrained(family.checkpoint, max_shard_size="50kB")
    shard = max(family.checkpoint.glob("model-*"))
    shard.unlink()
    refused(shard.name)


def test_nan_that_only_the_kernel_sees(family, refused):
    rewrite(family.checkpoint, lambda t: t[MATRIX][9, 7].fill_(float("nan")))
    refused(MATRIX, NotFiniteError)


def test_zero3s_empty_tensors_with_no_shards_beside_them(family, refused):
    rewrite(family.checkpoint, lambda t: {name: torch.zeros(0) for name in t})
    refused("ZeRO-3")


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn])
def test_quantised_weights(family, refused, dtype):
    rewrite(family.instruct, lambda t: t.update({MATRIX: t[MATRIX].to(dtype)}))
    refused(f"{MATRIX} is (quantised|FP8)")


def test_too_little_disk(refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    refused("1.0 kB", TransientError)


def test_an_out_that_holds_other_files(refused, out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    refused("notes.txt", UsageError)


def test_an_out_that_holds_an_input(family, refused, out):
    refused(str(out / "base"), UsageError, base=shutil.move(family.base, out / "base"))


def test_replacing_a_graft_whose_checkpoint_is_gone(family, refused, out, tmp_path):
    graft_checkpoint(shutil.copytree(family.checkpoint, tmp_path / "gone"), out, **family.pair)
    shutil.rmtree(tmp_path / "gone")
    refused(f"{tmp_path / 'gone'}.*--redo-final", UsageError)
