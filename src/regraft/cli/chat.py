"""chat."""

import logging
import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from typing import TYPE_CHECKING

from regraft.cli.common.display import showing
from regraft.cli.common.speakers import Speaker, speakers_for
from regraft.cli.common.terminal import explain
from regraft.cli.parser import GRAFT_OPTIONS, MODEL_OPTIONS, given
from regraft.core.errors import InputError, RegraftError, UsageError
from regraft.data.streams import first_bad_character
from regraft.data.tokenizer import template_source
from regraft.flows.config import section
from regraft.graft.sources import Source
from regraft.inference.devices import choose_device
from regraft.inference.endpoint import clients_at, is_url
from regraft.inference.served import ServedConversation, client_for_gguf, is_served

if TYPE_CHECKING:
    from regraft.inference.conversation import Conversation

    Conversations = Sequence[Conversation | ServedConversation]

_NOT_TEXT = "the prompt is not valid UTF-8. Save its file as UTF-8, or set the terminal to that."

log = logging.getLogger(__name__)


def chat(arguments: Namespace) -> None:
    if arguments.max_new_tokens < 1 or not 0 <= arguments.temperature < math.inf:
        raise UsageError("--max-new-tokens must be at least 1, and --temperature at least 0")
    if arguments.prompt is not None and not arguments.prompt.strip():
        raise UsageError("the prompt is empty. Give one after -p, or leave -p out to type several.")
    grafting = {key: value for key, value in given(arguments, *GRAFT_OPTIONS).items() if key != "device"}
    flags = section("model", **given(arguments, *MODEL_OPTIONS)) | section("graft", **grafting)
    served = list(filter(is_served, arguments.models))
    local = [name for name in arguments.models if name not in served]
    if served and (arguments.average or (flags and not local)):
        raise UsageError("a GGUF file or a server cannot be grafted. Name a checkpoint, or drop the flags.")
    clients = clients_at(list(filter(is_url, served)), arguments.key_variables)
    loaded = _load(speakers_for(local, flags, average=bool(arguments.average)), arguments) if local else []
    settings = arguments.system, arguments.max_new_tokens, arguments.temperature
    with ExitStack() as servers:
        conversations: list[Conversation | ServedConversation] = [*loaded]
        for place, name in enumerate(arguments.models):
            if name in served:
                client = clients.get(name) or client_for_gguf(name, arguments.device, servers)
                conversations.insert(place, ServedConversation(name, client, *settings))
        _talk(conversations, arguments)


def _talk(conversations: "Conversations", arguments: Namespace) -> None:
    if arguments.prompt is not None:
        _ask(conversations, arguments.prompt)
        return
    is_typed = sys.stdin.isatty()
    for prompt in _prompts(is_typed):
        if prompt == "/clear":
            for each in conversations:
                each.history.clear()
        elif is_typed:
            _ask_and_go_on(conversations, prompt)
        else:
            _ask(conversations, prompt)


def _load(speakers: Sequence[Speaker], arguments: Namespace) -> "list[Conversation]":
    template = next(filter(None, (each.template_folder for each in speakers)), None)
    if arguments.template_from and not (template := template_source(arguments.template_from)):
        raise InputError(f"{arguments.template_from}: has no chat template. Name the instruct model.")
    if template is None:
        raise InputError(
            f"{speakers[0].name}: has no chat template. To graft it first, add --base B --instruct I; "
            "to hear it as it is, add --template-from I."
        )
    device = choose_device(arguments.device or "auto", sum(each.parameters for each in speakers))
    with redirect_stdout(sys.stderr):  # Libraries print as they are imported, and the reply must stand alone.
        from regraft.inference.conversation import Conversation
        from regraft.inference.models import Loader

        loader, conversations = Loader(device, bool(arguments.trust_remote_code)), []
        for speaker in speakers:
            model = speaker.model
            loaded = (
                loader.from_source(model, template) if isinstance(model, Source) else loader.from_plan(model, template)
            )
            settings = arguments.system, arguments.max_new_tokens, arguments.temperature
            conversations.append(Conversation(speaker.name, loaded, *settings))
    return conversations


def _prompts(is_typed: bool) -> Iterator[str]:
    if is_typed:
        import readline  # noqa: F401  It gives `input` its editing keys and its history.

        log.info("/clear forgets the conversation. Ctrl-C stops a reply, and Ctrl-D or /exit ends.")
    with suppress(EOFError):
        while (line := _next_line(is_typed)) != "/exit":
            if line:
                yield line


def _next_line(is_typed: bool) -> str:
    try:
        return input("> " if is_typed else "").strip().removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise InputError(_NOT_TEXT) from None


def _ask(conversations: "Conversations", prompt: str) -> None:
    if first_bad_character(prompt) is not None:
        raise InputError(_NOT_TEXT)
    with showing([each.name for each in conversations]) as show:
        cut_off = [each for place, each in enumerate(conversations) if not each.reply(prompt, partial(show, place))]
    for each in cut_off:
        log.warning("the reply of %s was cut off. If it had more to say, raise --max-new-tokens", each.name)


def _ask_and_go_on(conversations: "Conversations", prompt: str) -> None:
    """A turn that fails or is stopped is forgotten by all, so that they go on from the same place."""
    before = [list(each.history) for each in conversations]
    try:
        _ask(conversations, prompt)
    except (KeyboardInterrupt, RegraftError) as error:
        if isinstance(error, RegraftError):
            explain(error)
        for each, history in zip(conversations, before, strict=True):
            each.history = history
