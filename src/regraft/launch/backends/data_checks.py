"""Reads the built-in trainer's data before it does."""

from collections.abc import Iterator
from itertools import islice

from regraft import hub
from regraft.findings import Finding
from regraft.formatting import counted
from regraft.launch.job import Job
from regraft.training.records import Messages, files_of, read_records
from regraft.training.settings import DataSettings, DataSource
from regraft.training.tokens import conversation, load_tokenizer

_BAD_RECORDS_SHOWN = 10
_HUB_RECORDS_READ = 1000
_CONVERSATIONS_TRIED = 200


def check_source(job: Job, data: DataSettings, source: DataSource, characters: list[int]) -> Iterator[Finding]:
    """Reads every record of a local source, and appends its length to `characters` if it read them all."""
    is_local = bool(files_of(source))
    good = bad = length = 0
    conversations: list[tuple[str, Messages]] = []
    for record in islice(read_records(source, data, streaming=True), None if is_local else _HUB_RECORDS_READ):
        if record.content is None:
            bad += 1
            yield Finding("error", "data", f"{record.place}: {record.problem}.")
            if bad == _BAD_RECORDS_SHOWN:
                yield Finding("error", "data", f"{source.path}: not read past its first {bad} bad records.")
                return
            continue
        good, length = good + bool(record.content), length + len(str(record.content))
        if isinstance(record.content, list) and len(conversations) < _CONVERSATIONS_TRIED:
            conversations.append((record.place, record.content))
    if not good and not bad:
        yield Finding("error", "data", f"{source.path}: holds no text.", "check the file.")
    elif not bad:
        read = counted(good, "record") if is_local else f"its first {counted(good, 'record')}"
        yield Finding("ok", "data", f"{source.path}: {read}, {length:,} characters.")
        characters += [length] * is_local
    if conversations:
        chat_source = job.model.chat_source
        tokenizer = load_tokenizer(
            hub.locate(job.base, weights=False), hub.locate(chat_source, weights=False) if chat_source else None
        )
        cut = sum(not any(conversation(*each, tokenizer, data.max_length)["scored"][1:]) for each in conversations)
        if cut:
            share = f"{cut} of its first {len(conversations)} conversations"
            message = f"{source.path}: {share} are cut before the assistant speaks, and are skipped."
            yield Finding("warning", "data", message, "raise data.max_length.")
