"""`regraft chat`: talks to one model, or to several side by side."""

import logging
import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from pathlib import Path

from regraft.cli.common.display import showing
from regraft.cli.common.speakers import Speaker, speakers_for
from regraft.cli.common.terminal import explain
from regraft.cli.parser import GRAFT_OPTIONS, MODEL_OPTIONS, given
from regraft.core.errors import InputError, RegraftError, UsageError
from regraft.data.streams import first_bad_character
from regraft.data.tokenizer import template_source
from regraft.flows.config import section
from regraft.graft.sources import Source
from regraft.inference.chat import ChatModel
from regraft.inference.conversation import Conversation
from regraft.inference.devices import choose_device
from regraft.inference.endpoint import clients_at, is_url
from regraft.inference.llama_cpp import LlamaCpp
from regraft.inference.served import ServedChatModel, gguf_client, is_served

_NOT_TEXT = "the prompt is not valid UTF-8. Save its file as UTF-8, or set the terminal to that."

log = logging.getLogger(__name__)


def chat(arguments: Namespace) -> None:
    """Loads or connects to each model that is named, and answers the prompt or each line of the standard input."""
    if arguments.max_new_tokens < 1 or not 0 <= arguments.temperature < math.inf:
        raise UsageError("--max-new-tokens must be at least 1, and --temperature at least 0")
    if arguments.prompt is not None and not arguments.prompt.strip():
        raise UsageError("the prompt is empty. Give one after -p, or leave -p out to type several.")
    grafting = {key: value for key, value in given(arguments, *GRAFT_OPTIONS).items() if key != "device"}
    flags = section("model", **given(arguments, *MODEL_OPTIONS)) | section("graft", **grafting)
    served = list(filter(is_served, arguments.models))
    local = [name for name in arguments.models if name not in served]
    if served and (arguments.average or (flags and not local)):
        raise UsageError("a GGUF file or a server cannot be grafted. Name a checkpoint, or drop the graft's flags.")
    clients = clients_at(list(filter(is_url, served)), arguments.key_variables)
    thinks = bool(given(arguments, "think").get("think"))
    models = _load(speakers_for(local, flags, average=bool(arguments.average)), arguments, thinks) if local else []
    with ExitStack() as servers:
        for place, name in enumerate(arguments.models):
            if name not in served:
                continue
            if (client := clients.get(name)) is None:
                file, on_cpu = Path(name).expanduser(), arguments.device == "cpu"
                client = servers.enter_context(gguf_client(LlamaCpp(), file, 1, on_cpu=on_cpu))
            models.insert(place, ServedChatModel(name, client, thinks=thinks))
        settings = arguments.system, arguments.max_new_tokens, arguments.temperature
        _talk([Conversation(model, *settings) for model in models], arguments)


def _talk(conversations: Sequence[Conversation], arguments: Namespace) -> None:
    if arguments.prompt is not None:
        _ask(conversations, arguments.prompt)
        return
    is_typed = sys.stdin.isatty()
    for prompt in _prompts(is_typed):
        if prompt == "/clear":
            for conversation in conversations:
                conversation.history = ()
        elif is_typed:
            _ask_and_go_on(conversations, prompt)
        else:
            _ask(conversations, prompt)


def _load(speakers: Sequence[Speaker], arguments: Namespace, thinks: bool) -> list[ChatModel]:
    template = next(filter(None, (speaker.template_folder for speaker in speakers)), None)
    if arguments.template_from and not (template := template_source(arguments.template_from)):
        raise InputError(f"{arguments.template_from}: has no chat template. Name the instruct model.")
    if template is None:
        raise InputError(
            f"{speakers[0].name}: has no chat template. To graft it first, add --base B --instruct I; "
            "to chat with it as it is, add --template-from I."
        )
    device = choose_device(arguments.device or "auto", sum(speaker.parameters for speaker in speakers))
    with redirect_stdout(sys.stderr):  # Libraries print as they are imported, and the reply must stand alone.
        from regraft.inference.local import LocalChatModel
        from regraft.inference.models import Loader

        loader, models = Loader(device, bool(arguments.trust_remote_code)), list[ChatModel]()
        for speaker in speakers:
            model = speaker.model
            loaded = (
                loader.from_source(model, template) if isinstance(model, Source) else loader.from_plan(model, template)
            )
            models.append(LocalChatModel(speaker.name, loaded, thinks=thinks))
    return models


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


def _ask(conversations: Sequence[Conversation], prompt: str) -> None:
    if first_bad_character(prompt) is not None:
        raise InputError(_NOT_TEXT)
    cut_off = []
    with showing([conversation.model.name for conversation in conversations]) as show:
        for place, conversation in enumerate(conversations):
            if not conversation.reply(prompt, partial(show, place)):
                cut_off.append(conversation.model.name)
    for name in cut_off:
        log.warning("the reply of %s was cut off. If it had more to say, raise --max-new-tokens", name)


def _ask_and_go_on(conversations: Sequence[Conversation], prompt: str) -> None:
    """Asks a prompt. If a reply fails or is stopped, all models forget the turn, so that they stay in step."""
    before = [conversation.history for conversation in conversations]
    try:
        _ask(conversations, prompt)
    except (KeyboardInterrupt, RegraftError) as error:
        if isinstance(error, RegraftError):
            explain(error)
        for conversation, history in zip(conversations, before, strict=True):
            conversation.history = history
