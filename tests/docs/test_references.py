"""Every link, flag and config key in the docs exists."""

import re
from pathlib import Path

import pytest
import yaml

from regraft.cli.parser import parsers
from regraft.flows.config import RunConfig, all_keys
from tests.support.commands import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
KEYS = dict(all_keys(RunConfig))
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}
FILES = (".py", ".json", ".jsonl", ".yaml", ".log", ".pt", ".safetensors", ".gguf", ".bin", ".Modelfile", ".md")
# Of Megatron, DeepSpeed, llama.cpp, a user's script, Trainer and the benchmarks.
OTHERS_FLAGS = {"--softmax-type", "--split", "--deepspeed", "--jinja", "--resume", "--wandb_key", "--learning_rate"}
OTHERS_FLAGS |= {"--rounds", "--caches", "--checkpoints", "--parts", "--paragraphs", "--seed"}
COMMANDS = {name: {*each._option_string_actions} for name, each in parsers()[1].items()}


def dead_links(text, page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        name, _, anchor = target.partition("#")
        if not (path := page.parent / name if name else page).exists():
            yield target
        elif anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            yield from [target] * (
                anchor not in (re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
            )


def unknown_flags(text):
    for command, rest in re.findall(r"(?:^ {4,}(?:\$ |\w+=\S+ )*|`)regraft ([a-z]+)([^`#\n&]*)", text, re.MULTILINE):
        flags = re.findall(r"(?<![\w-])--[a-z][\w-]*", rest)
        yield from [command] if command not in COMMANDS else {*flags} - COMMANDS[command]
    known = {"--version", *OTHERS_FLAGS}.union(*COMMANDS.values())
    for span in re.findall(r"`(--[^`]*)`", text):
        yield from (each for each in re.findall(r"--[a-z][\w-]*", span) if each not in known and each != "--plus")


def unknown_keys(text):
    named = re.findall(r"(?:`|--set '?)([a-z]+(?:\.\w+)+)(?=[`:= ])", text)
    for block in re.findall(rf"^    (?:{'|'.join(SECTIONS)}):.*(?:\n      .*)*", text, re.MULTILINE):
        named += dotted(yaml.safe_load(block))
    for key in (each for each in named if each.partition(".")[0] in SECTIONS and not each.endswith(FILES)):
        home = max((each for each in KEYS if f"{key}.".startswith(f"{each}.")), key=len)
        if home != key and "dict[" not in str(KEYS[home].annotation):
            yield key


def dotted(section, prefix=""):
    for key, value in section.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_what_exists(page):
    text = page.read_text()
    assert [*dead_links(text, page), *unknown_flags(text), *unknown_keys(text)] == []


def test_the_readme_lists_every_page():
    assert {Path(each).name for each in re.findall(r"\(docs/(\S+?\.md)", PAGES[0].read_text())} == {
        each.name for each in PAGES[1:]
    }


def test_each_kind_of_mistake_is_found():
    text = """[a](gone.md) [b](README.md#gone) `--gone` `train.gone` `train.args.any` `regraft gone`

    regraft status ROOT --watch --set merge.gone=1
    publish:
      gone: 1
"""
    assert [*dead_links(text, PAGES[0])] == ["gone.md", "README.md#gone"]
    assert {*unknown_flags(text)} == {"gone", "--watch", "--gone"}
    assert {*unknown_keys(text)} == {"train.gone", "merge.gone", "publish.gone"}
