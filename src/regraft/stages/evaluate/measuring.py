"""Scores one loaded model."""

import math
from functools import partial
from typing import Any

import torch

from regraft.core.errors import InputError
from regraft.data.rows import collate
from regraft.data.settings import DataSource
from regraft.inference.endpoint import Reply
from regraft.inference.models import Candidate
from regraft.inference.sampling import Draw, can_sample, generate, has_only_full_attention, sample
from regraft.run.scores import Measure, Measurements
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.asking import mark_open_book, mark_replies
from regraft.stages.evaluate.suite import EvalSuite, Half, half_of
from regraft.stages.evaluate.texts import sample_of

_TOKENS_A_BATCH = 1024  # Each has a row of logits as long as the vocabulary.
_FEW_SEQUENCES, _STRETCH = 8, 16  # So few give no interval, so stretches of their tokens are resampled.


@torch.no_grad()
def measure(candidate: Candidate, suite: EvalSuite, *, harness: bool = True, half: Half | None = None) -> Measurements:
    """A model with no chat template, of its own or borrowed, gets only the losses."""
    losses = measure_losses(candidate, suite, half)
    can_chat = candidate.chat_tokenizer.chat_template
    scores = mark_replies(partial(_replies, candidate, suite), suite, half) if can_chat else Measurements()
    scores.metrics = losses | scores.metrics
    if harness and suite.settings.tasks:
        from regraft.stages.evaluate.harness import run_tasks

        scores.metrics |= run_tasks(candidate, suite.settings)
    return scores


@torch.no_grad()
def measure_with_open_book(candidate: Candidate, suite: EvalSuite, reference: str) -> Measurements:
    can_chat = candidate.chat_tokenizer.chat_template
    return mark_open_book(partial(_replies, candidate, suite), suite, reference) if can_chat else Measurements()


@torch.no_grad()
def measure_losses(candidate: Candidate, suite: EvalSuite, half: Half | None = None) -> dict[str, Measure]:
    return {name: _loss(candidate, suite, sources, half) for name, sources in suite.texts.items()}


def _loss(candidate: Candidate, suite: EvalSuite, sources: list[DataSource], half: Half | None) -> Measure:
    model = candidate.model
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    rows = sample_of(sources, suite, candidate.tokenizer, positions)
    rows = [_half_of_sequence(rows[0], half)] if half and len(rows) == 1 else half_of(rows, half)
    size, totals = max(_TOKENS_A_BATCH // max(len(row["input_ids"]) for row in rows), 1), []
    for start in range(0, len(rows), size):
        batch = collate(rows[start : start + size])
        logits = model(input_ids=batch["input_ids"].to(model.device), use_cache=False).logits
        for predicted, labels in zip(logits, batch["labels"].to(model.device), strict=True):
            losses = torch.nn.functional.cross_entropy(predicted[:-1].float(), labels[1:], reduction="none")
            scored = losses[labels[1:] >= 0]
            stretches = torch.split(scored, _STRETCH) if len(rows) < _FEW_SEQUENCES else [scored]
            totals += [(each.sum().item(), len(each)) for each in stretches]
    if not all(math.isfinite(loss) for loss, _ in totals):
        raise InputError(f"{candidate.name}: its loss is NaN or infinite. The model is broken: do not use it.")
    return intervals.mean_loss(totals, suite.settings.seed)


def _half_of_sequence(row: dict[str, Any], half: Half) -> dict[str, Any]:
    """With only every other stretch of its tokens scored."""
    places = [
        place for place, is_scored in enumerate(row["scored"] or [1] * len(row["input_ids"])) if is_scored and place
    ]
    if len(places) < 2:
        raise InputError("a text of the evaluation is too short to be split in two halves. Give a longer one.")
    chosen = set(half_of(places, half, min(_STRETCH, len(places) // 2)))
    return {**row, "scored": [place in chosen for place in range(len(row["input_ids"]))]}


def _replies(candidate: Candidate, suite: EvalSuite, prompts: list[str]) -> list[Reply]:
    """Greedy, so that a score does not depend on luck."""
    model, tokenizer, stop_ids = candidate.model, candidate.chat_tokenizer, candidate.stop_ids
    options = {"add_generation_prompt": True, "return_dict": False, "enable_thinking": False}
    encoded = [tokenizer.apply_chat_template([{"role": "user", "content": text}], **options) for text in prompts]
    order = sorted(range(len(prompts)), key=lambda index: len(encoded[index]))
    replies = [Reply("", False)] * len(prompts)
    # Ours is faster: it drops a row that has ended, and reads the system prompt once.
    write = sample if can_sample(model) and has_only_full_attention(model) else generate
    for start in range(0, len(order), suite.settings.batch_size):
        batch = order[start : start + suite.settings.batch_size]
        draws = [Draw(tuple(encoded[index]), 0, suite.settings.max_new_tokens, 0, 0) for index in batch]
        for place, tokens, stopped in write(model, draws, stop_ids):
            replies[batch[place]] = Reply(tokenizer.decode(tokens, skip_special_tokens=True), stopped)
    return replies
