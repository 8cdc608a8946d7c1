"""`regraft data`: shows what the built-in trainer will see."""

import heapq
import itertools
import json
import random
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from regraft.cli.common.terminal import print_table
from regraft.core.errors import UsageError
from regraft.core.formatting import counted
from regraft.data.passages import PASSAGE_CHARACTERS, Passage
from regraft.data.rows import IGNORED, labels_of
from regraft.data.summary import Summary
from regraft.data.tokenizer import chat_tokenizer
from regraft.flows.config import assignment, load_run_config
from regraft.train.launch.backends import backend_of
from regraft.train.launch.backends.data_checks import Survey, in_all, survey

_FILES_LISTED = 30


def data(arguments: Namespace) -> None:
    config = load_run_config(Path(arguments.config).expanduser(), map(assignment, arguments.assignments))
    backend = backend_of(config.job())
    if not backend.reads_data:
        raise UsageError(f"{arguments.config}: sets train.script, which reads its own data. Nothing can be shown.")
    if arguments.show < 0:
        raise UsageError("--show takes a number of samples, such as 3")
    if arguments.passages is not None and arguments.passages < 0:
        raise UsageError("--passages takes a number of passages, such as 10")
    with redirect_stdout(sys.stderr):  # Libraries print as they load, and the JSON must stand alone.
        found = survey(backend, bool(arguments.restart))
        characters = config.synthesize.passage_characters if config.synthesize else PASSAGE_CHARACTERS
        passages, in_total = (
            _drawn(found.data.passages(characters), arguments.passages) if arguments.passages else ([], None)
        )
    summary, samples = found.summary, _samples(found, arguments.show)
    skipped = dict(sorted((summary.skipped | summary.passed_over).items()))
    if arguments.json:
        figures = {key: value for key, value in asdict(summary).items() if key != "passed_over"}
        figures |= {"tokens": summary.tokens, "isolated": found.is_isolated, "skipped": skipped, "samples": samples}
        figures["converted"] = {path: share._asdict() for path, share in summary.converted.items()}
        figures |= {"passages": [passage._asdict() for passage in passages], "passage_count": in_total}
        print(json.dumps(figures))
        return
    for number, sample in enumerate(samples, 1):
        _show(number, sample, found.data.tokenizer)
    for passage in passages:
        page = f", page {passage.page}" if passage.page else ""
        print(_printable(f"== {passage.title}\n== from {passage.source}{page}\n{passage.text}\n"))
    if in_total is not None:
        print(f"That was {len(passages):,} of {counted(in_total, 'passage')}.\n")
    _print_files(summary, skipped)
    _print_sources(summary)
    print(f"\nIn all, {in_all(found)}")
    for warning in summary.warnings:
        print(f"warning: {_printable(warning)}")


def _samples(found: Survey, count: int) -> list[dict[str, list[int]]]:
    """Returns `count` training sequences, spread evenly so that every source appears."""
    rows, count = found.data.train, min(count, len(found.data.train))
    chosen = (rows[number * len(rows) // count] for number in range(count))
    return [{"input_ids": row["input_ids"], "labels": labels_of(row, isolated=found.is_isolated)} for row in chosen]


def _drawn(passages: Iterable[Passage], count: int) -> tuple[list[Passage], int]:
    """Returns `count` passages in their order, drawn at random but the same each time, and how many there are."""
    chance, numbers = random.Random(0), itertools.count()
    drawn = heapq.nsmallest(count, ((chance.random(), next(numbers), passage) for passage in passages))
    return [passage for _, _, passage in sorted(drawn, key=lambda entry: entry[1])], next(numbers)


def _show(number: int, sample: dict[str, list[int]], tokenizer: Any) -> None:
    from rich.console import Console
    from rich.text import Text

    console, text, scored = Console(soft_wrap=True), Text(), sum(label != IGNORED for label in sample["labels"])
    has_colour = console.is_terminal and console.color_system and not console.no_color
    pairs = zip(sample["input_ids"], sample["labels"], strict=True)
    for has_loss, run in itertools.groupby(pairs, lambda pair: pair[1] != IGNORED):
        words = _printable(chat_tokenizer(tokenizer).decode([token for token, _ in run]))
        text.append(f"[[{words}]]" if has_loss and not has_colour else words, "green" if has_loss else "dim")
    legend = "in green" if has_colour else "in [[ ]]"
    console.print(Text(f"sample {number}: {len(sample['labels'])} tokens; the {scored} {legend} have a loss", "bold"))
    console.print(text, end="\n\n")


def _print_files(summary: Summary, skipped: dict[str, str]) -> None:
    read = list(dict.fromkeys(path for source in summary.sources for path in source.files))
    for path in read[:_FILES_LISTED]:
        share = f": {summary.converted[path]}" if path in summary.converted else ""
        print(f"read     {_printable(path)}{share}")
    if rest := len(read[_FILES_LISTED:]):
        print(f"read     {rest:,} more files, which --json lists")
    for path, cause in skipped.items():
        print(f"skipped  {_printable(path)}: {_printable(cause)}")


def _print_sources(summary: Summary) -> None:
    def shown(*counts: int | None) -> str:
        return " + ".join(f"{count or 0:,}" for count in counts) if any(counts) else "-"

    rows = [
        [
            "SOURCE",
            "FOR",
            "FILES",
            "DOCUMENTS",
            "TOKENS",
            "EPOCHS",
            "COPIES + NEAR",
            "REMOVED",
            "HELD OUT",
            "CUT TOKENS",
        ]
    ]
    for source in summary.sources:
        sizes = map(shown, (len(source.files), source.documents, source.tokens))
        epochs, copies = (
            "-" if source.epochs is None else f"{source.epochs:.3g}",
            shown(source.exact_duplicates, source.near_duplicates),
        )
        losses = map(shown, (source.removed, source.held_out, source.truncated_tokens))
        rows.append([source.path, source.role, *sizes, epochs, copies, *losses])
    print()
    print_table(rows)


def _printable(text: str) -> str:
    """Returns the text with its control characters escaped, because a terminal would obey them."""
    return "".join(
        character if character.isprintable() or character in "\n\t\xa0" else ascii(character)[1:-1]
        for character in text
    )
