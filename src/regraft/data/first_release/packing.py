"""How it packed text, and which tokens of a conversation it scored."""

from collections.abc import Iterable, Iterator
from typing import Any

from regraft.core.errors import InputError
from regraft.data.records import Record
from regraft.data.rows import Row
from regraft.data.shapes import Chat, Turn
from regraft.data.tokenizer import chat_tokenizer, document_marks

_BATCH_CHARACTERS = 1 << 20


def sequences(records: Iterable[Record], tokenizer: Any, max_length: int) -> Iterator[Row]:
    opening, closing = document_marks(tokenizer)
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
            if isinstance(record.content, Chat):
                sequence = _conversation(record.place, record.content.turns, tokenizer, max_length)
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
        size += len(str(record.content.turns if isinstance(record.content, Chat) else record.content)) + 1
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _conversation(place: str, messages: list[Turn], tokenizer: Any, max_length: int) -> Row:
    chatting = chat_tokenizer(tokenizer)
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
