import json

import pytest
import transformers

from tests.support.commands import REPOSITORY

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256}
TORCHTITAN = 5762  # Tokens a second on each of eight H100s, at 2 × 8,192 tokens. No constant was taken from it.


@pytest.fixture
def llama(config, tmp_path):
    """A run of Llama 3.1 8B, of which only the config is here."""
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path / "8b")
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
    assert [each["strategy"] for each in facts["strategies"] if not each["fits"]] == ["ddp"]


def test_what_does_not_fit_is_said_with_what_would(plan, cli, llama):
    facts = plan(path := llama("train.strategy=auto"), "1xH100")
    assert (facts["strategy"], facts["as_configured"]) == ("zero2+offload", False)
    assert facts["host_bytes"] > 100e9
    assert "--set train.strategy=zero2 --set train.offload=true" in cli("plan", path, "--gpus", "H100")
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
    transformers.MixtralConfig(**LLAMA_8B, num_local_experts=8).save_pretrained(tmp_path / "8b")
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
