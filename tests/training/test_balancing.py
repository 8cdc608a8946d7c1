import json

import pytest
import torch
import yaml

from regraft.flows.config import load_run_config
from regraft.train.builtin.balancing import RouterBalancer
from tests.support.commands import REPOSITORY
from tests.support.models import build, weights

BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"


@pytest.mark.full
def test_the_bias_update_lowers_the_busiest_experts_share(train, tmp_path):
    busiest = {}
    for rate in (0, 1e-2):
        overrides = {"output_dir": tmp_path / str(rate), "train": {"router_bias_rate": rate, "device": "cpu"}}
        settings = load_run_config(REPOSITORY / "configs/tiny-moe.yaml", [overrides])
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings.model_dump(mode="json")))
        train(tmp_path / "run.yaml")
        report = json.loads((tmp_path / f"{rate}/logs/expert_load.jsonl").read_text().splitlines()[-1])
        assert sum(report["shares"]["model.layers.0.mlp"]) == pytest.approx(1, abs=1e-3)
        assert weights(tmp_path / f"{rate}/checkpoint-200")[BIAS].any() == bool(rate)
        busiest[rate] = report["busiest"]
    assert busiest[1e-2] < busiest[0] / 2, busiest


@pytest.mark.parametrize("model_type", ["deepseek_v3", "dots1", "minimax_m2"])
def test_other_families_routers_are_found_counted_and_kept_in_fp32(model_type):
    sizes = {"n_routed_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes |= {
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "n_shared_experts": 1,
        "num_key_value_heads": 4,
    }
    model = build(model_type, **sizes)
    balancer = RouterBalancer(model, 1e-3)
    model.bfloat16()(torch.arange(8)[None])
    balancer.on_step_end(None, None, type("Control", (), {"should_log": False, "should_save": False}))
    biases = [getattr(*router) for router in balancer.routers.values()]
    assert [(bias.dtype, bias.abs().max().item()) for bias in biases] == [(torch.float32, pytest.approx(1e-3))] * 2
