"""Against megatron-core itself, which `make test-full` installs. MEGATRON_CORE names another copy."""

import json
import os
import shlex

import pytest
import torch

from regraft import graft_checkpoint
from regraft.flows.config import assignment, load_run_config
from regraft.train.launch.backends import backend_of
from regraft.train.launch.session import attempt_for
from tests.support.commands import REPOSITORY, two_ranks
from tests.support.models import load_whole

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("megatron")]

TINY = "seq_len=16 hidden_size=32 num_layers=3 num_attention_heads=4 moe_ffn_hidden_size=16 init_std=0.1"
MODELS = {
    "dense": ("num_experts=0", "", {}),
    "dense, untied, split by tensor": ("num_experts=0 tie_embedding=false mp_size=2", "", {"in_shards": True}),
    "experts, split by expert": ("num_experts=4 ep_size=2", "", {}),
    "experts, top 1": ("num_experts=4 ep_size=1 moe_topk=1", "", {"in_shards": True, "engine_names": True}),
    "shared experts, dense first": ("num_experts=4 ep_size=1 num_shared_experts=2", "--moe-layer-freq [0,1,1]", {}),
}
VARIANTS = (
    "",
    "mp_size=2 pp_size=2 ep_size=2 num_shared_experts=1 tie_embedding=false activation_checkpoint=true",
    "load_balancing=aux_loss moe_router_score_function=softmax tokenizer_type=gpt2bpe tokenizer_model=/vocabulary",
    "pretrained_ckpt_root_path=/models pretrained_ckpt_name=first rotary_base=1e5 save_tokens=1",
)


def argv(recipe, processes=8):
    overrides = [f"train.processes={processes}", *(f"train.megatron.{each}" for each in recipe.split())]
    job = load_run_config(REPOSITORY / "configs/megatron-dsv3.yaml", map(assignment, overrides)).job()
    backend = backend_of(job)
    words = backend.plan(attempt_for(backend, backend.batch, None, "job"), {"WANDB_API_KEY": "set"}).argv
    return words[words.index(job.train.script) + 1 :]


def run_megatron(folder, jobs):
    (folder / "jobs.json").write_text(json.dumps(jobs))
    env = {
        "PYTHONPATH": os.environ.get("MEGATRON_CORE", REPOSITORY / ".venv/megatron"),
        "CUDA_DEVICE_MAX_CONNECTIONS": 1,
    }
    return two_ranks(REPOSITORY / "tests/support/megatron_writer.py", folder / "jobs.json", env=env)


def test_its_parser_and_validation_accept_our_arguments_and_can_refuse(tmp_path):
    jobs = [{"argv": argv(recipe), "world_size": 8} for recipe in (*VARIANTS, "moe_router_score_function=softmax")]
    run_megatron(tmp_path, jobs[:-1]).finish()
    assert "sigmoid" in run_megatron(tmp_path, jobs[-1:]).finish(1)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    jobs = [
        {"argv": argv(f"{TINY} {recipe}", 2) + shlex.split(extra), "out": str(folder / name), **options}
        for name, (recipe, extra, options) in MODELS.items()
    ]
    jobs.append({"argv": [*jobs[0]["argv"], "--softmax-type", "off-by-one"], "out": str(folder / "off by one")})
    run_megatron(folder, jobs).finish()
    return folder


def test_another_softmax_is_refused(written, cli, tmp_path):
    refusal = cli("graft", written / "off by one/iter_0000001", "--out", tmp_path / "out", status=1)
    assert "softmax_type=off-by-one" in refusal


@pytest.mark.parametrize("name", MODELS)
def test_an_exports_logits_match_megatrons(written, family, tmp_path, states, name):
    assert states(written / name) == {"iter_0000001": "pending"}
    graft_checkpoint(written / name / "iter_0000001", tmp_path / "out", base=family.base, save_dtype="fp32")
    model, theirs = load_whole(tmp_path / "out"), torch.load(written / name / "logits.pt")
    assert model.config.model_type == ("glm4_moe" if "experts" in name else "llama")
    assert theirs.std() > 0.1
    assert (model(torch.arange(3, 19)[None]).logits - theirs).abs().max() < 1e-5
