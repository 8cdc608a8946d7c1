"""The built-in trainer's loss, which is computed in chunks, against each model's own."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from regraft.data.rows import collate
from regraft.train.builtin.loss import ChunkedLoss
from tests.support.architectures import tiny
from tests.support.models import build

ROWS = [
    {"input_ids": [3, 9, 8, 2, 7, 7, 11, 2], "scored": [], "starts": [4]},
    {"input_ids": [3, 6, 4, 12, 13], "scored": [0, 0, 0, 1, 1]},
]
MODELS = {
    "tied": lambda: tiny("llama"),
    "capped": lambda: build("gemma2", head_dim=8, final_logit_softcapping=0.2),
    "scaled": lambda: build("cohere", logit_scale=3.0),
    "experts, with their own loss": lambda: build("mixtral", output_router_logits=True),
    "multimodal": lambda: tiny("Mistral3"),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("regraft.train.builtin.loss.LOGITS_AT_ONCE", 3 * 32)


def fits(model):
    tokens = torch.tensor([ROWS[0]["input_ids"]])
    return ChunkedLoss(model).is_the_models_own(lambda: model(input_ids=tokens, labels=tokens))


def loss_and_gradients(model, batch, autocast):
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        loss = model(**batch, use_cache=False, num_items_in_batch=torch.tensor(20)).loss
    (3 * loss).backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_its_gradients_are_the_models_own(name, autocast):
    model, batch = MODELS[name]().eval(), collate(ROWS, isolated=True)
    assert fits(model)
    expected = loss_and_gradients(model, batch, autocast)
    with ChunkedLoss(model).of(batch["labels"]):
        actual = loss_and_gradients(model, batch, autocast)
    torch.testing.assert_close(actual, expected, **{"rtol": 0.03, "atol": 0.01} if autocast else {})


def test_logits_are_computed_only_for_labelled_tokens_and_a_few_at_a_time(monkeypatch):
    from regraft.train.builtin import loss

    model, batch, chunks, own = tiny("llama"), collate(ROWS, isolated=True), [], loss._loss_and_gradient
    monkeypatch.setattr(loss, "_loss_and_gradient", lambda rows, *rest: chunks.append(len(rows)) or own(rows, *rest))
    with ChunkedLoss(model).of(batch["labels"]):
        assert model(**batch, use_cache=False).logits.shape[1] == 1
    assert chunks == [3, 3, 2]


def test_a_model_whose_logits_are_made_in_another_way_keeps_its_own_loss():
    doubled = tiny("llama")
    doubled.config.logit_scale = 2.0  # A Llama ignores this key.
    assert not fits(doubled)
    assert not fits(build("phi"))  # Its head has a bias.


def test_packed_documents_stay_apart_in_a_fused_attention_kernel():
    model, batch = tiny("llama").eval(), collate(ROWS, isolated=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        packed = model(**batch, use_cache=False).logits[0, 4:]
    torch.testing.assert_close(packed, model(batch["input_ids"][:1, 4:]).logits[0])
