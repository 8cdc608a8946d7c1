import re
import shutil
import sys

import pytest

from regraft import graft_checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.megatron import TRACKER
from regraft.cli.common.variables import MEGATRON_VARIABLES
from regraft.core.errors import UnfinishedError
from regraft.core.process.ports import free_port
from regraft.flows.config import load_run_config
from regraft.train.launch.backends import backend_of
from regraft.train.launch.output import Output
from tests.support import pretrain_gpt
from tests.support.commands import REPOSITORY
from tests.support.models import assert_same, expected_graft, load_whole, make_family, weights

DEFAULT = REPOSITORY / "configs/megatron-dsv3.yaml"
NAME = (
    "dsv3-0.5b-q16-kv2-ep-16-sep-0-top2-cf-2-bias-1e-3-bf16-ep4-mp1-pp1-lr-2e-3-minlr-3.0e-5-bs-4096-gpus-8-seqlen-8192"
)


@pytest.fixture(autouse=True)
def export(monkeypatch):
    for name in MEGATRON_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda text: [monkeypatch.setenv(*each.split("=", 1)) for each in text.split()]


@pytest.fixture
def recipe(config, tmp_path):
    """Four steps, with a save after every second."""
    for ending in (".bin", ".idx"):
        (tmp_path / f"text{ending}").touch()
    megatron = {"seq_len": 16, "global_batch_size": 4, "train_tokens": 256, "save_tokens": 128, "ep_size": 1}
    megatron |= {
        "data_path": "text",
        "tokenizer_model": "base",
        "hidden_size": 32,
        "num_layers": 2,
        "moe_ffn_hidden_size": 48,
    }
    train = {"launcher": "megatron", "script": pretrain_gpt.__file__, "device": "cpu", "processes": 1}
    train |= {"megatron": megatron, "retry_cooldown_seconds": 0}
    return lambda *assignments: config(*assignments, model={}, data=None, train=train)


def root_of(path):
    return load_run_config(path).job().root


def test_the_default_plan_has_the_old_scripts_name_and_figures(cli):
    output = cli("train", DEFAULT, "--dry-run")
    for expected in (
        *(f"name: {NAME}\n", "--train-samples 122070", "--lr-warmup-samples 1220", "--lr-decay-samples 120849"),
        *("--save-interval 29", "--eval-iters 0", "OMP_NUM_THREADS", "--nproc_per_node 8", "--master_port 6000"),
        *("balancing-type none --moe-router-enable-expert-bias", "--moe-router-score-function sigmoid"),
    ):
        assert expected in output
    assert "--wandb-project" not in output


def test_variables_override_keep_their_spelling_and_apply_only_to_megatron(cli, export, config, monkeypatch):
    export("LR=0.00020 SEQ_LEN=4_096 SAVE_TOKENS=10 NUM_SHARED_EXPERTS=2 NAME_PREFIX=my- TIE_EMBEDDING=false NNODES=2")
    export("TOKENIZER_TYPE=hf_tokenizer_qwen DATA_PATH=/data WANDB_API_KEY=0123456789abcdef MIN_LR=1e-9")
    monkeypatch.setenv("EXTRA_ARGS", "--split 98,2,0 --note 'a b'")
    output = cli("train", DEFAULT, "--dry-run", "--set", "train.megatron.min_lr=1.0e-6")
    for expected in (
        *("name: my-dsv3", "-sep-2-", "-lr-0.00020-minlr-1.0e-6-bs-4096-gpus-16-seqlen-4096", "using LR=0.00020"),
        *("--save-interval 1 ", "shared-expert-intermediate-size 1536", "--untie-", "--data-path /data/qwen2.5"),
        *("--eval-iters 10", "--wandb-project DSV3", "--split 98,2,0 --note 'a b'\n"),
    ):
        assert expected in output
    assert "0123456789abcdef" not in output
    assert "using" not in cli("train", config(), "--dry-run")


@pytest.mark.parametrize(
    ("variables", "pattern"),
    [
        ("MP_SIZE=3", r"world size\D+8\D+mp_size × pp_size\D+3"),
        ("PP_SIZE=4", r"world size\D+8\D+ep_size × pp_size\D+16"),
        ("NUM_EXPERTS=6", r"num_experts\D+6\D+ep_size\D+4"),
        ("NUM_LAYERS=5 PP_SIZE=2", r"num_layers\D+5\D+pp_size\D+2"),
        ("HIDDEN_SIZE=1000", r"hidden_size\D+1000\D+num_attention_heads\D+16"),
        ("NUM_QUERY_GROUPS=3", r"16\D+num_query_groups\D+3"),
        ("GLOBAL_BATCH_SIZE=100", r"global_batch_size\D+100\D+batch_size\D+8"),
        ("MOE_TOPK=17", r"moe_topk\D+17\D+num_experts\D+16"),
        ("MOE_ROUTER_SCORE_FUNCTION=softmax", "moe_router_score_function"),
        ("MOE_AUX_LOSS_COEFF=0.01", "MOE_AUX_LOSS_COEFF"),
        ("TOKENIZER_TYPE=other", "TOKENIZER_TYPE=other"),
        ("LR=fast", "LR=fast"),
        ("TASK_UUID=../x", "slash"),
    ],
)
def test_what_megatron_would_refuse_is_refused_with_both_numbers(cli, export, variables, pattern):
    export(variables)
    assert re.search(pattern, cli("train", DEFAULT, "--dry-run", status=2))


def test_preflight_finds_missing_files_and_a_changed_schedule_at_once(cli, recipe, export, tmp_path):
    path = recipe("train.megatron.tokenizer_model=residual")
    pretrain_gpt.save(root_of(path), 2, lr_decay_samples=77)
    (tmp_path / "text.idx").unlink()
    export(f"PRETRAINED_CKPT_ROOT_PATH={tmp_path} PRETRAINED_CKPT_NAME=typo")
    output = cli("preflight", path, status=1)
    for expected in ("text.idx does not exist", "typo does not exist", "residual has no hf_", "lr_decay_samples 77"):
        assert expected in output


@pytest.mark.full
def test_two_nodes_fail_together_then_resume_and_export(flow, recipe, family, tmp_path, states):
    path = recipe(
        "train.nodes=2", f"train.master_port={free_port()}", "retention={}", "train.retries=0", "model.base=base"
    )

    def on_both_nodes(status, **env):
        nodes = [flow("run", path, env={"NODE_RANK": rank, "NCCL_API_KEY": "hush-hush-hush", **env}) for rank in (0, 1)]
        return [node.finish(status) for node in nodes]

    assert "node 1: the trainer exited with status 3" in on_both_nodes(1, FATE="fail:1:3", TASK_UUID="first")[0]
    leader, last = on_both_nodes(0, TASK_UUID="second")
    assert "resuming from iter_0000002" in leader
    assert "progress: step 4/4, loss 10.5000" in last
    assert "iteration        2/" not in last

    root = root_of(path)
    assert states(root) == {"iter_0000002": "exported", "iter_0000004": "exported"}
    load_whole(root / "iter_0000004/residued")
    assert (root / "linked_runs.txt").read_text() == "first\nsecond\n"
    logs = tmp_path / f"out/log/second_{root.name}"
    assert (logs / "checkpoint").resolve() == root
    assert {"LOG_NODE_RANK_0.log", "LOG_NODE_RANK_1.log", "launch-settings.json"} <= {
        each.name for each in logs.iterdir()
    }
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in next(logs.glob("ENV-*.log")).read_text()
    assert not [each for each in logs.iterdir() if each.is_file() and "hush" in each.read_text()]


@pytest.mark.full
def test_a_run_that_is_wiped_resumes_from_its_backup(flow_here, recipe, tmp_path, states, monkeypatch):
    path = recipe("publish.backup=./backup", "train.retries=0", "model.base=base")
    monkeypatch.setenv("FATE", "fail:0:3")
    flow_here("run", path, status=1)
    monkeypatch.delenv("FATE")
    shutil.rmtree(tmp_path / "out")
    output = flow_here("run", path)
    assert "resuming from iter_0000002" in output
    assert "iteration        2/" not in output
    assert states(root_of(path)) == {"iter_0000002": "exported", "iter_0000004": "exported"}


def test_exit_0_before_the_last_step_is_unfinished_and_a_damaged_newest_is_passed_over(train, recipe, export):
    path = recipe()
    root = root_of(path)
    pretrain_gpt.save(root, 2)
    next(pretrain_gpt.save(root, 3).glob("*.distcp")).write_bytes(b"")
    export("FATE=quit:4")
    with pytest.raises(UnfinishedError, match="iter_0000002"):
        train(path)
    assert (root / TRACKER).read_text() == "2"
    assert list(root.glob("set-aside/*/iter_0000003"))


def test_a_nan_iteration_is_noticed():
    output = Output()
    output.read(" [time] iteration        7/      29 | consumed samples: 28 | number of nan iterations:   1 |")
    assert (output.step, output.total) == (7, 29)
    assert "NaN" in output.permanent_error


def test_an_export_justifies_a_deletion_only_if_the_user_says_so_and_the_tracker_rules(cli, tmp_path, states):
    root = tmp_path / "run"
    for step in (1, 2, 3):
        graft_checkpoint(folder := pretrain_gpt.save(root, step), folder / "residued")
    pretrain_gpt.save(root, 4)
    (root / TRACKER).write_text("3")
    assert "allow_exported" in cli("clean", root)
    assert list(states(root).values()) == ["exported", "exported", "exported", "incomplete"]
    cli("clean", root, "--set", "retention={allow_exported: true, undo: rounded}")
    assert list(states(root).values()) == ["final", "final", "exported", "incomplete"]
    cli("ungraft", root / "iter_0000001", "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), weights(root / "iter_0000001/residued"))
    load_whole(tmp_path / "back")


def test_with_a_residual_it_is_grafted_and_can_be_undone(tmp_path, cli):
    graft_checkpoint(pretrain_gpt.save(tmp_path / "run", 0), tmp_path / "start", save_dtype="fp32")
    family = make_family(tmp_path, load_whole(tmp_path / "start"))
    folder = pretrain_gpt.save(tmp_path / "run", 5)
    graft_checkpoint(folder, tmp_path / "export", save_dtype="fp32")
    graft_checkpoint(folder, tmp_path / "graft", **family.pair)
    assert_same(weights(tmp_path / "graft"), expected_graft(tmp_path / "export", **family.pair))
    graft_checkpoint(folder, folder / "residued", **family.pair)
    graft_checkpoint(newer := pretrain_gpt.save(tmp_path / "run", 6), newer / "residued", **family.pair)
    cli("clean", tmp_path / "run", "--set=retention.undo=exact")
    graft_checkpoint(folder, tmp_path / "again", **family.pair)
    assert_same(weights(tmp_path / "again"), weights(tmp_path / "graft"))
    cli("ungraft", folder, "--out", tmp_path / "back")
    assert_same({name: each.float() for name, each in weights(tmp_path / "back").items()}, weights(tmp_path / "export"))


@pytest.mark.parametrize(
    "setting", [{"softmax_type": "off-by-one"}, {"attn_logit_softcapping": 30.0}, {"new_trick": 2}]
)
def test_an_argument_that_is_set_and_not_known_to_be_harmless_is_refused_by_name(cli, tmp_path, monkeypatch, setting):
    usual = {"new_and_unset": None, "softmax_type": "vanilla", "log_interval": 7, "adam_beta1": 0.8}
    cli("graft", pretrain_gpt.save(tmp_path / "run", 1, **usual), "--out", tmp_path / "usual")
    folder, (name,) = pretrain_gpt.save(tmp_path / "run", 2, **usual | setting), setting
    assert f"with {name}={setting[name]} has no" in cli("graft", folder, "--out", tmp_path / "out", status=1)
    monkeypatch.setenv("REGRAFT_MEGATRON_HARMLESS", "new_trick")
    cli("graft", folder, "--out", tmp_path / "out", status=int(name != "new_trick"))


def test_an_architecture_with_no_equivalent_is_refused_but_can_still_be_resumed(cli, tmp_path):
    folder = pretrain_gpt.save(tmp_path / "run", 1, multi_latent_attention=True)
    assert "multi_latent_attention=True has no equivalent" in cli("graft", folder, "--out", tmp_path / "out", status=1)
    assert find_checkpoints(tmp_path / "run")[0].why_not_resumable is None


def test_what_megatron_would_refuse_after_the_launch_is_found_before(cli, recipe, tmp_path, gpus):
    gpus({"total": 80})
    wsd = "train.megatron.lr_decay_style=WSD"
    assert "train.megatron.lr_wsd_decay_tokens" in cli("preflight", recipe(wsd), status=2)
    plan = cli("train", recipe(wsd, "train.megatron.lr_wsd_decay_tokens=64"), "--dry-run")
    assert "--lr-wsd-decay-samples 4 " in plan
    (tmp_path / "megatron/core").mkdir(parents=True)
    (tmp_path / "megatron/core/package_info.py").write_text("MAJOR = 0\nMINOR = 21\n")
    said = cli(
        "preflight",
        recipe(f"train.script={shutil.copy(pretrain_gpt.__file__, tmp_path)}", "train.device=gpu"),
        status=1,
    )
    assert "transformer_engine is not installed" in said
    assert ("Megatron 0.21 needs Python 3.12" in said) == (sys.version_info < (3, 12))


def test_the_last_step_is_known_where_train_iters_was_not_saved(recipe):
    backend = backend_of(load_run_config(recipe("train.script_args=[--train-samples, '24']")).job())
    backend.job.root.mkdir(parents=True)
    for step in (4, 6):
        pretrain_gpt.save(backend.job.root, step, train_iters=None, train_samples=24, global_batch_size=4)
    assert [backend.ends_at(each) for each in find_checkpoints(backend.job.root)] == [False, True]
