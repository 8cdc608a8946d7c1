"""`make test-gpu`, which needs no network. `make test-full` takes the same steps on the CPU."""

import json
import os
import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from regraft.core.formatting import size_text
from regraft.core.hardware.gpus import list_gpus
from regraft.data.rows import collate
from regraft.run.scores import read_scores
from regraft.train.estimates.memory import CUDA_CONTEXT
from tests.support.commands import sabotage
from tests.support.generator import PROMPTS, write_corpus_for_any_generator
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


WAYS = {
    "single": [],
    "lora": ["train.lora={}", "train.args.gradient_checkpointing=true"],
    "qlora": ["train.lora={quantize: true}"],
    "ddp": ["train.strategy=ddp"],
    "zero2": ["train.strategy=zero2"],
    "zero3": ["train.strategy=zero3"],
    "zero2+offload": ["train.strategy=zero2", "train.offload=true"],
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_trains_in_about_the_predicted_memory(run, train, cli, family, device, way, tmp_path, caplog, capsys):
    caplog.set_level("INFO")
    use_architecture(family, build(**LARGE if device == "gpu" else {"hidden_size": 64, "intermediate_size": 128}))
    processes = min(len(list_gpus()), 2) or 2 if way.startswith(("ddp", "zero")) else 1
    settings = [*WAYS[way], f"train.processes={processes}", "train.args.learning_rate=0.01"]
    if device == "gpu":  # Activations then count too.
        (tmp_path / "corpus.jsonl").write_text((tmp_path / "corpus.jsonl").read_text() * 20)
        settings.append("data.max_length=1024")
    path = run(*settings, "train.args.max_steps=2", "train.retries=0")
    predicted = json.loads(cli("preflight", path, "--json"))["predicted"]
    assert train(path) == "training finished, at checkpoint-2"
    pair = ["--base", family.base, "--instruct", family.instruct, "--allow-unrelated"]
    cli("graft", tmp_path / "out/checkpoint-2", "--out", tmp_path / "graft", *pair)
    assert not torch.equal(weights(tmp_path / "graft")[MATRIX], weights(family.instruct)[MATRIX].bfloat16())
    if device == "gpu":
        number, unit = re.search(r"peak memory of .* and ([\d.]+) ([MG])B on its GPU", caplog.text).groups()
        measured, expected = float(number) * {"M": 1e6, "G": 1e9}[unit], predicted["gpu_bytes"] - CUDA_CONTEXT
        with capsys.disabled():
            print(f"\n{way}: predicted {size_text(expected)} on each GPU, and torch reserved {size_text(measured)}")
        assert measured == pytest.approx(expected, rel=0.3, abs=5e8)


def test_packed_documents_stay_apart_in_a_fused_kernel(device):
    place = "cuda" if device == "gpu" else "cpu"
    model = build(hidden_size=256).to(place, torch.bfloat16)
    batch = collate([{"input_ids": list(range(3, 30)), "scored": [], "starts": [10]}] * 2, isolated=True)
    batch = {name: values.to(place) for name, values in batch.items()}
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        packed = model(**batch, use_cache=False)
        packed.loss.backward()
    torch.testing.assert_close(packed.logits[:, 10:], model(batch["input_ids"][:, 10:]).logits, atol=0.03, rtol=0)


def test_the_generator_the_adapters_trainer_and_the_scorer_take_turns_on_one_card(run, flow, cli, device, tmp_path):
    (tmp_path / "questions.jsonl").write_text(json.dumps({"question": "w1 w2?", "answer": "w3"}))
    write_corpus_for_any_generator(tmp_path / "corpus.jsonl")
    settings = ["train.lora={}", "data.replay=0.3", "synthesize={times: 3, min_overlap: 0, max_new_tokens: 30}"]
    settings += ["evaluate={quick: true, gate: {}, questions: questions.jsonl}"]
    one_card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    output = flow("run", run(*settings), *PROMPTS, env=one_card if device == "gpu" else {}).finish()
    places = re.findall(r"(?:loading|scoring) \S+ on (cuda|cpu)", output)
    assert set(places) == {"cuda" if device == "gpu" else "cpu"}
    assert len(places) >= 6  # Two writers, two grafts and the references.
    assert read_scores(tmp_path / "out", "checkpoint-4").dtype == ("bfloat16" if device == "gpu" else "float32")
    cli("export", tmp_path / "out/checkpoint-4", "--to", "adapter", "--out", tmp_path / "adapter")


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
