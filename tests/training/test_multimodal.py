"""Training the text of a model that also sees images."""

import json

import pytest
import torch

from tests.support.architectures import tiny
from tests.support.models import use_architecture, weights


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["Gemma3", "Mistral3"])
def test_it_trains_under_ddp_with_its_tower_frozen_and_is_grafted_and_scored(
    flow, config, family, states, tmp_path, architecture
):
    use_architecture(family, tiny(architecture))
    settings = ["train.processes=2", "train.args.gradient_checkpointing=true", "train.args.weight_decay=0.1"]
    settings += ["train.retries=0", "evaluate={quick: true, gate: {}}", "data.replay=0.1"]
    flow("run", config(*settings, "train.args.max_steps=2")).finish()
    flow("run", config(*settings)).finish()
    assert set(states(tmp_path / "out").values()) == {"grafted"}
    before, after = weights(family.base), weights(tmp_path / "out/checkpoint-4")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)


def test_a_model_that_cannot_be_trained_on_text_is_refused_before_anything_is_written(cli, config, family):
    use_architecture(family, tiny("T5"))
    said = cli("preflight", config(), "--json", status=1)
    findings = json.JSONDecoder().raw_decode(said)[0]["findings"]
    assert any(finding["level"] == "error" and "t5" in finding["message"] for finding in findings)
