"""`regraft chat`: talks to one model, or to several side by side."""

import json
import logging
import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from regraft.cli.common.display import as_text, showing
from regraft.cli.common.libraries import library_for
from regraft.cli.common.speakers import Speaker, speakers_for
from regraft.cli.common.terminal import explain
from regraft.cli.parser import GRAFT_OPTIONS, MODEL_OPTIONS, given
from regraft.core.errors import InputError, RegraftError, UsageError
from regraft.data.library import DECLINED, Finding, Library
from regraft.data.passages import Passage
from regraft.data.streams import first_bad_character
from regraft.data.tokenizer import template_source
from regraft.flows.config import section
from regraft.graft.sources import Source
from regraft.inference.chat import ChatModel, Reply
from regraft.inference.conversation import Conversation, Turn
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
    speakers = speakers_for(local, flags, average=bool(arguments.average)) if local else []
    with ExitStack() as stack:
        if library := library_for(arguments):
            stack.callback(library.close)
        loaded = _load(speakers, arguments, thinks) if speakers else []
        settings = arguments.system, arguments.max_new_tokens, arguments.temperature
        conversations = [Conversation(model, *settings, special_tokens=tokens) for model, tokens in loaded]
        for place, name in enumerate(arguments.models):
            if name not in served:
                continue
            if (client := clients.get(name)) is None:
                file, on_cpu = Path(name).expanduser(), arguments.device == "cpu"
                client = stack.enter_context(gguf_client(LlamaCpp(), file, 1, on_cpu=on_cpu))
            conversations.insert(place, Conversation(ServedChatModel(name, client, thinks=thinks), *settings))
        _talk(_Chat(conversations, library, bool(arguments.json)), arguments.prompt)


@dataclass
class _Chat:
    """The conversations with all models, which get the same prompts and the same passages."""

    conversations: Sequence[Conversation]
    library: Library | None
    as_json: bool
    subject: tuple[str, ...] = ()  # The words of the last question, to which a follow-up may refer.

    def clear(self) -> None:
        self.subject = ()
        for conversation in self.conversations:
            conversation.history = ()

    def ask(self, prompt: str) -> None:
        if first_bad_character(prompt) is not None:
            raise InputError(_NOT_TEXT)
        finding = self.library.consult(prompt, self.subject) if self.library else Finding()
        if finding.is_declined:  # No model is asked, and none remembers the turn: a model would go on declining.
            turns = [Turn(Reply(DECLINED, True), ())] * len(self.conversations)
        else:
            turns = self._replies(prompt, finding.passages)
        self.subject = finding.subject
        if self.as_json:
            print(json.dumps(self._as_json(prompt, finding, turns)), flush=True)
        elif finding.is_declined:
            print(DECLINED, flush=True)
        elif places := dict.fromkeys(_place_of(passage) for turn in turns for passage in turn.passages):
            print(as_text(f"Sources: {'; '.join(places)}"), flush=True)
        elif self.library:
            log.info("that reply is from memory: the model was shown no passage")
        for conversation, turn in zip(self.conversations, turns, strict=True):
            name = conversation.model.name
            if list(turn.passages) != list(finding.passages):
                log.warning("%s was shown only a part of the passages, because its context is too short", name)
            if not turn.reply.is_whole:
                log.warning("the reply of %s was cut off. Unless it was repeating itself, raise --max-new-tokens", name)

    def ask_and_go_on(self, prompt: str) -> None:
        """Asks a prompt. If a reply fails or is stopped, all models forget the turn, so that they stay in step."""
        before = [conversation.history for conversation in self.conversations]
        try:
            self.ask(prompt)
        except (KeyboardInterrupt, RegraftError) as error:
            if isinstance(error, RegraftError):
                explain(error)
            for conversation, history in zip(self.conversations, before, strict=True):
                conversation.history = history

    def _replies(self, prompt: str, passages: Sequence[Passage]) -> list[Turn]:
        names = [conversation.model.name for conversation in self.conversations]
        with nullcontext(lambda place, text: None) if self.as_json else showing(names) as show:
            return [
                conversation.reply(prompt, partial(show, place), passages)
                for place, conversation in enumerate(self.conversations)
            ]

    def _as_json(self, prompt: str, finding: Finding, turns: Sequence[Turn]) -> dict[str, object]:
        replies = [
            {
                "model": conversation.model.name,
                "text": turn.reply.text,
                "cut_off": not turn.reply.is_whole,
                "passages": [passage._asdict() for passage in turn.passages],
            }
            for conversation, turn in zip(self.conversations, turns, strict=True)
        ]
        return {"prompt": prompt, "declined": finding.is_declined, "coverage": finding.coverage, "replies": replies}


def _place_of(passage: Passage) -> str:
    """Returns a passage's file and page, on one line. A file below the working folder is named from there."""
    source = " ".join(passage.source.removeprefix(f"{Path.cwd()}/").splitlines())
    return f"{source}, page {passage.page}" if passage.page else source


def _talk(exchange: _Chat, only_prompt: str | None) -> None:
    if only_prompt is not None:
        exchange.ask(only_prompt)
        return
    is_typed = sys.stdin.isatty()
    for prompt in _prompts(is_typed, shows_a_mark=is_typed and not exchange.as_json):
        if prompt == "/clear":
            exchange.clear()
        elif is_typed:
            exchange.ask_and_go_on(prompt)
        else:
            exchange.ask(prompt)


def _load(speakers: Sequence[Speaker], arguments: Namespace, thinks: bool) -> list[tuple[ChatModel, list[str]]]:
    """Returns each model, loaded, with the special tokens of its tokenizer."""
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

        loader, models = Loader(device, bool(arguments.trust_remote_code)), list[tuple[ChatModel, list[str]]]()
        for speaker in speakers:
            model = speaker.model
            loaded = (
                loader.from_source(model, template) if isinstance(model, Source) else loader.from_plan(model, template)
            )
            special = [token.content for token in loaded.chat_tokenizer.added_tokens_decoder.values() if token.special]
            models.append((LocalChatModel(speaker.name, loaded, thinks=thinks), special))
    return models


def _prompts(is_typed: bool, *, shows_a_mark: bool) -> Iterator[str]:
    if is_typed:
        import readline  # noqa: F401  It gives `input` its editing keys and its history.

        log.info("/clear forgets the conversation. Ctrl-C stops a reply, and Ctrl-D or /exit ends.")
    with suppress(EOFError):
        while (line := _next_line(shows_a_mark)) != "/exit":
            if line:
                yield line


def _next_line(shows_a_mark: bool) -> str:
    try:
        return input("> " if shows_a_mark else "").strip().removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise InputError(_NOT_TEXT) from None
