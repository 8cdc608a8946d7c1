"""Turns records into training sequences: text is packed, and a conversation is scored on the assistant's turns."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from regraft import hub
from regraft.errors import InputError
from regraft.graft.vocabulary import Tokenizer
from regraft.training.records import Messages, Record

_BATCH_CHARACTERS = 1 << 20

Sequence = dict[str, list[int]]  # `input_ids`, and `scored`: empty if every token is.


def template_source(name: str | None) -> Path | None:
    """The folder of an instruct model or a residual, if it has a chat template."""
    folder = hub.locate(name, weights=False) if name else None
    return folder if folder and Tokenizer(folder).template_text else None


def load_tokenizer(base: Path, template_from: Path | None) -> Any:
    """The base's tokenizer. If it has no chat template, it borrows the instruct model's."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(base, trust_remote_code=False)
        if template_from and template_source(str(template_from)) and not tokenizer.chat_template:
            tokenizer.borrowed = AutoTokenizer.from_pretrained(template_from, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise InputError(f"{base}: its tokenizer, or the instruct model's, does not load ({error}).") from None
    if not tokenizer("Some text, 1 2 3.", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{base}: has no tokenizer. Save one into the model's folder.")
    return tokenizer


def sequences(
    records: Iterable[Record], tokenizer: Any, max_length: int, *, mark_ends: bool = True
) -> Iterator[Sequence]:
    opening = [tokenizer.bos_token_id] if tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id] else []
    closing = [tokenizer.eos_token_id] if mark_ends and tokenizer.eos_token_id is not None else []
    packed: list[int] = []
    at_start = True
    for batch in _batches(records):
        texts = [record for record in batch if isinstance(record.content, str) and record.content]
        encoded = (
            tokenizer([record.content for record in texts], add_special_tokens=False, verbose=False) if texts else {}
        )
        for record, ids in zip(texts, encoded.get("input_ids", []), strict=True):
            packed += opening * at_start + ids + closing * (not record.continues)
            at_start = not record.continues
        whole = len(packed) - len(packed) % max_length
        yield from ({"input_ids": packed[at : at + max_length], "scored": []} for at in range(0, whole, max_length))
        del packed[:whole]
        for record in batch:
            if isinstance(record.content, list):
                sequence = conversation(record.place, record.content, tokenizer, max_length)
                if any(sequence["scored"][1:]):  # Else it was cut before the assistant spoke, and has no loss.
                    yield sequence
    if len(packed) > 1:
        yield {"input_ids": packed, "scored": []}


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        if record.content is None:
            raise InputError(f"{record.place}: {record.problem}.")
        batch.append(record)
        size += len(str(record.content)) + 1
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def conversation(place: str, messages: Messages, tokenizer: Any, max_length: int) -> Sequence:
    chatting = getattr(tokenizer, "borrowed", tokenizer)
    if not chatting.chat_template:
        raise InputError(f"{place}: is a conversation, and no model here has a chat template. Set model.instruct.")
    # Parquet gives every turn every key, as null where it had none.
    messages = [{key: value for key, value in turn.items() if value is not None} for turn in messages]

    def render(count: int, prompt: bool = False) -> str:
        return str(chatting.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=prompt))

    try:
        text = render(len(messages))
        spans, cursor = [], 0
        for index, turn in enumerate(messages):
            content = turn.get("content", "").strip()
            found = text.find(content, cursor) if content else -1
            if turn["role"] == "assistant":
                before, through = render(index, prompt=True) if index else "", render(index + 1)
                if before and through.startswith(before) and text.startswith(through):
                    spans.append((len(before), len(through), False))
                elif found >= 0:  # This template writes earlier turns differently once more follow.
                    spans.append((found, found + len(content), True))
                cursor = spans[-1][1] if spans else cursor
            elif found >= 0:
                cursor = found + len(content)
    except Exception as error:  # A template can raise anything, and does for roles that it does not know.
        raise InputError(f"{place}: the chat template refuses this conversation ({error}).") from None
    encoded = chatting(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
    scored = [False] * len(ids)
    for start, stop, add_end_of_turn in spans:
        inside = [index for index, (first, last) in enumerate(offsets) if last > start and first < stop]
        for index in inside + [index + 1 for index in inside[-1:] if add_end_of_turn and index + 1 < len(ids)]:
            scored[index] = True
    return {"input_ids": ids[:max_length], "scored": scored[:max_length]}
