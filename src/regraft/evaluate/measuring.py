"""Scores one loaded model."""

import math
import random
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from regraft import hub
from regraft.data import first_release
from regraft.data.encoding import Encoder
from regraft.data.files import Ledger
from regraft.data.prepared import way_of_preparing
from regraft.data.records import Record
from regraft.data.rows import Row, collate, row_of
from regraft.data.settings import TOKEN_CACHE, DataSource
from regraft.data.tokenizer import load_tokenizer, template_source
from regraft.endpoint import Reply
from regraft.errors import InputError
from regraft.evaluate import intervals
from regraft.evaluate.asking import mark_open_book, mark_replies
from regraft.evaluate.models import Candidate
from regraft.evaluate.sampling import Draw, can_sample, generate, has_only_full_attention, sample
from regraft.evaluate.suite import EvalSuite, Half, half_of
from regraft.rundir.run_file import read_run_settings
from regraft.rundir.scores import Measure, Measurements

_SAMPLED_FROM = 100  # Times as much text as is scored.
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
        from regraft.evaluate.harness import run_tasks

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
    rows, model = _sampled(candidate, suite, sources), candidate.model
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


def _sampled(candidate: Candidate, suite: EvalSuite, sources: list[DataSource]) -> list[Any]:
    """The same sequences for every model that has the same tokenizer."""
    settings, positions = (
        suite.settings,
        getattr(candidate.model.config.get_text_config(), "max_position_embeddings", None),
    )
    length = min(settings.max_length, positions or settings.max_length)
    count = math.ceil(settings.max_tokens / length)
    if sources:
        records = chain.from_iterable(suite.records(source, Ledger()) for source in sources)
        rows = list(islice(_sequences(records, candidate.tokenizer, length), _SAMPLED_FROM * count))
    else:
        assert suite.root
        prepare, tokenizer = way_of_preparing(first_release.began(suite.root)), _trainers_tokenizer(suite.root)
        cache = (suite.out or suite.root) / TOKEN_CACHE
        held_out = prepare(suite.fields, tokenizer or candidate.tokenizer, cache).validation
        rows = list(islice(held_out, _SAMPLED_FROM * count))
        count = math.ceil(settings.max_tokens / suite.fields.max_length)
    if not rows:
        raise InputError(f"{Path(sources[0].path)}: gives no tokens to score. Is it empty?")
    return random.Random(settings.seed).sample(rows, min(count, len(rows)))


def _sequences(records: Iterable[Record], tokenizer: Any, length: int) -> Iterator[Row]:
    """The base and the instruct model end a text with different tokens, so no end is scored."""
    packed = np.zeros(0, np.uint32)
    for batch in Encoder(tokenizer, length, mark_ends=False).batches(records):
        packed = np.concatenate([packed, *(ids for piece, ids in batch if not piece.chat)])
        whole = len(packed) - len(packed) % length
        yield from map(row_of, packed[:whole].reshape(-1, length))
        yield from (row_of(ids) for piece, ids in batch if piece.chat)
        packed = packed[whole:]
    if len(packed) > 1:
        yield row_of(packed)


def _trainers_tokenizer(root: Path) -> Any:
    """Another end-of-text token would move every sequence's edges, and so put trained text among the held-out."""
    models = read_run_settings(root).get("model") or {}
    chat_source = models.get("instruct") or models.get("residual")
    return models.get("base") and load_tokenizer(
        hub.locate(models["base"], weights=False), template_source(chat_source)
    )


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
