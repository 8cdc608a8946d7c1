"""`make test-gpu`, which needs no network. `make test-full` takes the same steps on the CPU."""

import json
import re

import pytest
import torch

from regraft.core.formatting import size_text
from regraft.core.hardware.gpus import list_gpus
from regraft.run.scores import read_scores
from tests.support.commands import sabotage
from tests.support.models import MATRIX, build, load_whole, use_architecture, weights

ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
# 240 million parameters, so that the model, and not CUDA's own memory, decides the figures.
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "num_attention_heads": 16}


@pytest.fixture(params=[pytest.param("gpu", marks=ON_A_GPU), pytest.param("cpu", marks=pytest.mark.full)])
def device(request):
    return request.param


@pytest.fixture
def run(config, device):
    settings = [f"train.device={device}", "train.mixed_precision=bf16", "train.args.gradient_accumulation_steps=2"]
    return lambda *more: config(*settings, *more)


@pytest.mark.parametrize("strategy", ["single", "ddp", "zero2", "zero3", "zero2+offload"])
def test_each_strategy_trains_and_shows_its_memory_beside_the_prediction(
    run, train, cli, family, device, strategy, tmp_path, caplog, capsys
):
    caplog.set_level("INFO")
    use_architecture(family, build(**LARGE if device == "gpu" else {}))
    name, _, offload = strategy.partition("+")
    processes = 1 if name == "single" else min(len(list_gpus()), 2) or 2
    settings = [f"train.strategy={name}", f"train.offload={bool(offload)}", f"train.processes={processes}"]
    path = run(*settings, "train.args.max_steps=2", "train.retries=0")
    predicted = json.loads(cli("preflight", path, "--json"))["predicted"]
    assert train(path) == "training finished, at checkpoint-2"
    last = tmp_path / "out/checkpoint-2"
    cli("graft", last, "--out", tmp_path / "graft", "--base", family.base, "--instruct", family.instruct)
    assert not torch.equal(weights(tmp_path / "graft")[MATRIX], weights(family.instruct)[MATRIX].bfloat16())
    figures = f"{size_text(predicted['host_bytes'])} on the host for {processes} ranks and their launcher"
    figures += f", and {size_text(predicted['gpu_bytes'])} on each GPU, with CUDA's own" if device == "gpu" else ""
    with capsys.disabled():
        print(f"\n{strategy}\n  predicted: {figures}\n  measured {re.search('peak memory of .*', caplog.text)[0]}")


def test_a_run_is_killed_resumed_grafted_and_scored(run, flow, device, states, tmp_path):
    path = run("train.args.max_steps=6", "retention={}", "evaluate={quick: true, gate: {}}", "train.auto_tune=true")
    output, root = flow("run", path, env=sabotage(tmp_path, kill_in_step=4)).finish(), tmp_path / "out"
    assert "resuming from checkpoint-2" in output
    assert list(states(root).values()) == ["final", "final", "grafted"]
    assert len({read_scores(root, name).dtype for name in states(root)}) == 1
    graft = root / "checkpoint-6/residued"
    load_whole(graft)
    scoring = ["evaluate", graft, "--quick", "--device", "cuda" if device == "gpu" else "cpu"]
    assert "general_loss" in flow(*scoring).finish()
