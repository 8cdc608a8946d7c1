import json
import shutil

import pytest

from regraft.flows.config import load_run_config
from tests.support.commands import REPOSITORY
from tests.support.shapes import LLAMA_8B, QWEN_8B, config_alone

TORCHTITAN = 5762  # Tokens a second on each of eight H100s, at 2 × 8,192 tokens. No constant was taken from it.


@pytest.fixture
def llama(config, tmp_path):
    """A run of Llama 3.1 8B, of which only the config is here."""
    config_alone(tmp_path / "8b", LLAMA_8B)
    train = {"tokens": 10**9, "strategy": "zero3", "price_per_hour": 24}
    train["args"] = {"per_device_train_batch_size": 2, "gradient_checkpointing": True}
    return lambda *more: config("model={base: 8b, instruct: 8b}", "data.max_length=8192", *more, train=train)


@pytest.fixture
def plan(cli, tmp_path):
    def run(path, gpus="8xH100"):
        facts = json.loads(cli("plan", path, "--gpus", gpus, "--json"))
        assert not (tmp_path / "out").exists()
        return facts

    return run


def test_llama_8b_on_eight_h100s_is_within_30_percent_of_torchtitans_table(plan, llama):
    facts, published = plan(llama()), 1e9 / (8 * TORCHTITAN) / 3600
    assert (facts["parameters"], facts["strategy"], facts["as_configured"]) == (8_030_261_248, "zero3", True)
    assert facts["hours"] == pytest.approx(published, rel=0.3)
    assert facts["hours_range"][0] < published < facts["hours_range"][1]
    assert [facts["cost"], *facts["cost_range"]] == pytest.approx(
        [24 * facts["hours"], *(24 * each for each in facts["hours_range"])]
    )
    assert facts["saves"] == 16
    assert facts["peak_disk_bytes_without_cleanup"] == 16 * (facts["checkpoint_bytes"] + facts["graft_bytes"])
    assert facts["peak_disk_bytes_with_cleanup"] < facts["peak_disk_bytes_without_cleanup"] / 3
    assert facts["upload_bytes"] == pytest.approx(16 * 16.06e9, rel=0.01)
    fits = {way["strategy"]: way["fits"] for way in facts["strategies"]}
    assert (fits["ddp"], fits["zero2"], fits["ddp+lora"]) == (False, True, True)


def test_what_does_not_fit_is_said_with_what_would(plan, cli, llama):
    facts = plan(path := llama("train.strategy=auto"), "1xH100")
    ways = {way["strategy"]: way for way in facts["strategies"] if way["fits"]}
    assert facts["hours"] == facts["cheapest"]["hours"] == min(way["hours"] for way in ways.values())
    assert ("lora" in facts["strategy"], facts["as_configured"]) == (True, False)
    assert facts["cheapest_full"]["hours"] < ways["zero2+offload"]["hours"]
    assert ways["zero2+offload"]["host_bytes"] > 100e9
    assert " ".join(f"--set {setting}" for setting in facts["settings"]) in cli("plan", path, "--gpus", "H100")
    for way in ways.values():  # Each way's settings give that way.
        followed = plan(llama("train.strategy=auto", *way["settings"]), "1xH100")
        assert (followed["as_configured"], followed["gpu_bytes"]) == (True, way["gpu_bytes"])
    path = llama("train.strategy=auto")
    for name in ("smallest_machine", "fewest_gpus"):
        assert plan(path, facts[name]["gpus"])["fits"]
    assert facts["fewest_gpus"]["gpus"] == "4xH100"
    nothing = plan(llama("data.max_length=131072"), "1 × RTX 4090")
    assert (nothing["fits"], nothing["hours"], nothing["cost"]) == (False, None, None)


def test_it_shares_preflights_estimates_and_counts_the_data(plan, preflight, config, gpus):
    gpus({"total": 85}, {"total": 85})
    path = config("train.device=gpu", "retention={}", "train.args.max_steps=null", "train.args.num_train_epochs=2")
    facts, predicted = plan(path, "2xH100"), preflight(path, status=1)["predicted"]
    assert all(facts[name] == predicted[name] for name in ("gpu_bytes", "host_bytes", "peak_disk_bytes"))
    assert facts["tokens"] == pytest.approx(2 * 40 * 31, rel=0.1)
    assert facts["cost"] is None


def test_freezing_spares_memory_and_experts_spare_time(plan, llama, tmp_path):
    dense, frozen = plan(llama()), plan(llama("train.freeze=[embed_tokens, lm_head]"))
    assert dense["checkpoint_bytes"] - frozen["checkpoint_bytes"] == 12 * 2 * 128256 * 4096
    config_alone(tmp_path / "8b", LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8})
    experts = plan(llama(), "16xH200")
    assert experts["parameters"] > 5 * dense["parameters"]
    assert experts["hours"] < 3 * dense["hours"]


@pytest.mark.parametrize("gpus", ["8", "8xH1000", "0xH100", "12xH100"])
def test_gpus_that_it_does_not_know_are_wrong_usage(cli, config, gpus):
    assert f"--gpus {gpus}:" in cli("plan", config(), "--gpus", gpus, status=2)


def test_the_h200_config_is_planned_from_its_count_of_parameters(cli, tmp_path):
    said = cli("plan", REPOSITORY / "configs/h200.yaml", "--gpus=1xH200", f"--set=model.base={tmp_path}/absent")
    assert "zero2+offload, as the config has it" in said
    assert "preflight.parameters" in said


@pytest.fixture
def qwen(family, tmp_path):
    """Qwen3-8B's config with a tiny tokenizer, and a folder of documents that has 400,000 tokens."""
    config_alone(tmp_path / "qwen", QWEN_8B)
    for path in family.base.glob("tokenizer*"):
        shutil.copy(path, tmp_path / "qwen")
    (tmp_path / "documents").mkdir()
    for number in range(20):
        (tmp_path / f"documents/{number}.txt").write_text(f"w{number} " + "w1 w2 w3 w4 " * 5000)
    return tmp_path / "qwen"


def shipped(cli, name, gpus, qwen, *more):
    settings = [f"model.base={qwen}", f"model.instruct={qwen}", f"data.train={qwen.parent / 'documents'}", *more]
    flags = [f"--set={setting}" for setting in settings]
    return json.loads(cli("plan", REPOSITORY / f"configs/{name}.yaml", "--gpus", gpus, "--json", *flags))


def test_a_shipped_config_takes_an_8b_through_every_stage_on_a_24_gb_card(cli, qwen):
    facts = shipped(cli, "documents-24gb", "1xRTX4090", qwen, "train.price_per_hour=0.5", "publish.to=hf://a/b")
    assert (facts["strategy"], facts["as_configured"], facts["problems"]) == ("single+lora", True, [])
    assert facts["gpu_bytes"] < 24e9
    assert facts["host_bytes"] < 64e9
    assert facts["peak_disk_bytes"] + facts["download_bytes"] < 100e9
    stages = facts["stages"]
    assert list(stages) == ["synthesize", "train", "evaluate", "tune", "upload"]
    assert all(stage["cost"] == pytest.approx(stage["hours"] / 2) and stage["hours"] > 0 for stage in stages.values())
    assert stages["train"]["hours"] == facts["hours"]
    assert facts["total_hours"] == pytest.approx(sum(stage["hours"] for stage in stages.values()))
    (qwen / "config.json").write_text(json.dumps(QWEN_8B | {"num_hidden_layers": 72}))
    assert len(shipped(cli, "documents-24gb", "1xRTX4090", qwen)["problems"]) == 3


def test_the_download_counts_a_generator_unless_it_is_the_instruct_model(cli, qwen):
    generator = shutil.copytree(qwen, qwen.with_name("generator"))
    plans = [shipped(cli, "documents", "1xH100", qwen, f"synthesize.model={name}") for name in (qwen, generator)]
    assert [facts["download_bytes"] / facts["parameters"] for facts in plans] == [4, 6]


def test_an_endpoints_tokens_are_counted_and_priced_apart(cli, qwen):
    prices = ["synthesize.endpoint.input_price=1", "synthesize.endpoint.output_price=4"]
    writing = shipped(cli, "documents-8b", "8xH100", qwen, *prices)["stages"]["synthesize"]
    assert 30 * 400_000 < writing["tokens_out"] < writing["tokens_in"]
    assert writing["cost"] == pytest.approx((writing["tokens_in"] + 4 * writing["tokens_out"]) / 1e6)


def test_the_disk_prediction_knows_that_scoring_waits_for_the_trainers_gpus(plan, llama):
    def peak(*more):
        return plan(llama("retention={}", *more))["peak_disk_bytes"]

    everything = plan(llama())["peak_disk_bytes"]
    assert peak("evaluate={}") >= everything > 3 * peak()
    assert peak("evaluate.device=cpu") == peak("evaluate={}", "retention.allow_gated=true") == peak()


def test_this_machines_cpu_is_planned_and_a_run_shows_the_same_estimate(cli, plan, preflight, config):
    path = config("evaluate={}", "data.replay=0.2")
    facts = plan(path, "cpu")
    assert [name for name, stage in facts["stages"].items() if stage["hours"]] == ["synthesize", "train", "evaluate"]
    said = next(finding["message"] for finding in preflight(path)["findings"] if finding["check"] == "time")
    assert f"take {facts['total_hours'] * 3600:.0f} s" in said


@pytest.mark.parametrize(
    ("gpus", "strategy", "rate"),
    [("1xRTX4090", "single+lora", 2e-4), ("1xH100", "single+lora", 2e-4), ("8xH100", "zero", 2e-5)],
)
def test_init_fits_the_config_to_the_model_the_data_and_the_card(cli, plan, qwen, tmp_path, gpus, strategy, rate):
    path = tmp_path / "fitted.yaml"
    cli("init", tmp_path / "documents", "--base", qwen, "--instruct", qwen, "--gpus", gpus, "--out", path)
    facts, config = plan(path, gpus), load_run_config(path)
    assert (facts["strategy"].startswith(strategy), facts["as_configured"]) == (True, True)
    assert (config.train.args["learning_rate"], config.synthesize.model) == (rate, str(qwen))
    assert 1000 < facts["steps"] < 5000
    assert config.data.max_length >= 256
    assert facts["saves"] <= 8
    assert config.retention is None
    if config.train.lora:
        assert facts["peak_disk_bytes"] < 3 * facts["graft_bytes"]
    else:
        assert config.train.freeze == ["embed_tokens", "lm_head"]


def test_init_leaves_out_what_a_base_that_fits_only_in_4_bits_cannot_do(cli, plan, qwen, tmp_path):
    def init(layers, status=0):
        (qwen / "config.json").write_text(json.dumps(QWEN_8B | {"num_hidden_layers": layers}))
        pair = ["--base", qwen, "--instruct", qwen]
        return cli("init", tmp_path / "documents", *pair, "--gpus", "RTX4090", "--out", path, status=status)

    path = tmp_path / "fitted.yaml"
    assert "--gpus" in init(400, status=2)
    assert not path.exists()
    init(72)
    facts = plan(path, "RTX4090")
    assert (facts["strategy"], facts["as_configured"], facts["problems"]) == ("single+qlora", True, [])
