import json
import shutil

import pytest
import torch
import transformers

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.data import prepared
from regraft.data.isolation import isolates_documents
from regraft.data.rows import collate
from regraft.data.settings import TOKEN_CACHE
from tests.support.models import build, edit_json, load_whole

CHAT = [{"role": role, "content": f"w{number}"} for number, role in enumerate(["user", "assistant"] * 2)]
SMALL_HEADS = {"head_dim": 8}
MODELS = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "phi3", "olmo2", "granite", "smollm3", "gpt_neox", "gpt2")},
    **dict.fromkeys(["qwen3", "gemma", "gemma2", "gemma3_text"], SMALL_HEADS),
    "mixtral": {"num_local_experts": 2},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 32},
    "bloom": {},
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_packed_document_sees_no_other_in_each_model_that_is_said_to_keep_them_apart(model_type):
    model = build(model_type, **MODELS[model_type]).eval()
    is_said = isolates_documents(json.loads(model.config.to_json_string(use_diff=False)))
    assert is_said == (model_type not in ("opt", "bloom", "mamba", "lfm2"))
    if is_said:
        rows = [
            {"input_ids": [7, 8, 2, 9, 10, 2], "scored": [], "starts": [3]},
            {"input_ids": [9, 10, 2], "scored": []},
        ]
        batch = collate(rows, isolated=True)
        assert batch["labels"][0].tolist() == [7, 8, 2, -100, 10, 2]
        logits = model(**batch, use_cache=False).logits
        torch.testing.assert_close(logits[0, 3:], logits[1, :3], atol=1e-5, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("isolated", [True, False])
def test_the_trainers_loss_is_that_of_each_document_by_itself(train, config, family, tmp_path, isolated):
    documents = [[7, 8, 9, 10, 2], [20, 21, 2]]
    (tmp_path / "two.jsonl").write_text('{"text": "w1 w2 w3 w4"}\n{"text": "w14 w15"}')
    settings = ("data.train=two.jsonl", f"data.isolate_documents={isolated}", "train.args.logging_steps=1")
    train(config(*settings, "train.args.max_steps=1", "train.args.gradient_checkpointing=true"))
    (checkpoint,), model = find_checkpoints(tmp_path / "out"), load_whole(family.base)
    sequences = [torch.tensor([each]) for each in (documents if isolated else [documents[0] + documents[1]])]
    losses = [(model(each, labels=each).loss.item(), each.numel() - 1) for each in sequences]
    expected = sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
    assert checkpoint.scores("loss")[1] == pytest.approx(expected, abs=1e-5)


def test_a_budget_in_tokens_becomes_steps_of_chat_training(train, config, tmp_path):
    (tmp_path / "chat.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 8)
    settings = {"device": "cpu", "tokens": 3 * 2 * 12, "args": {"per_device_train_batch_size": 2}}
    train(config("data.train=chat.jsonl", train=settings))
    assert [each.step for each in find_checkpoints(tmp_path / "out")] == [3]


def test_a_run_that_another_trainer_began_goes_on_with_todays_data_pipeline(train, cli, config, family, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path / "out", max_steps=2, save_steps=2, use_cpu=True)
    rows = [{"input_ids": [7, 8, 9], "labels": [7, 8, 9]}] * 4
    transformers.Trainer(load_whole(family.base), arguments, train_dataset=rows).train()
    (tmp_path / "table.csv").write_text("text\nw1 w2 w3\nw4 w5 w6\n")
    path = config("data.train=table.csv")
    assert json.loads(cli("data", path, "--json"))["tokens"] == 8
    assert train(path) == "training finished, at checkpoint-4"


def test_a_run_resumes_on_the_tokens_that_it_prepared(train, cli, config, tmp_path, monkeypatch):
    def seen(*flags):
        return json.loads(cli("data", path, "--json", "--show", 1000, "--set=train.args.max_steps=9", *flags))

    def order_warnings():
        return [warning for warning in seen()["warnings"] if "may differ" in warning]

    train(path := config("data.validation=[]", "data.validation_fraction=0.2", "train.args.max_steps=2"))
    first, select = seen("--restart")["samples"], prepared.select
    with monkeypatch.context() as patch:  # A later release holds out other documents.
        patch.setattr(
            prepared, "select", lambda data, *rest: select(data.model_copy(update={"validation_fraction": 0.5}), *rest)
        )
        assert seen()["samples"] == first != seen("--restart")["samples"]
        assert not order_warnings()
    assert seen("--set=data.max_length=5")["samples"] != first

    for tokens in (tmp_path / "out" / TOKEN_CACHE).glob("v*-*"):
        shutil.rmtree(tokens)
    assert order_warnings()
    shutil.rmtree(tmp_path / "out" / TOKEN_CACHE)  # As after a restore.
    assert (seen()["samples"], order_warnings()) == (first, [])
    attempts = tmp_path / "out/regraft-attempts.json"
    (attempt,) = json.loads(attempts.read_text())["attempts"]
    edit_json(attempts, attempts=[attempt | {"versions": attempt["versions"] | {"tokenizers": "0.1"}}])
    assert order_warnings()
