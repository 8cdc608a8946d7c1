"""Writes test questions about one passage, each with an answer that is short enough for code to check."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse, groupby

from regraft.data.wording import GIVEN_AWAY, NOT_IN_PASSAGE, holds, is_question, sentences, spelled, states, words
from regraft.inference.chat import Reply, Request
from regraft.stages.synthesize.cleaning import cleaned
from regraft.stages.synthesize.filters import REPEATED, Grounding
from regraft.stages.synthesize.journal import Page
from regraft.stages.synthesize.settings import SynthesizeSettings
from regraft.stages.synthesize.tasks import Output, seed_of
from regraft.stages.synthesize.texts import request_about

NO_QUESTION, NO_SUBJECT, NO_SHORT_ANSWER = "is no question and answer", "names no subject", "has no short answer"
# How many attempts are made for each sentence.
_ATTEMPTS = 3
_LONGEST_ANSWER, _SHORT_WORD = 4, 3
_LABEL = re.compile(r"^[\W\d]*\w+\**: *\**")
_ASKED = re.compile(r"(.+?[?\uff1f\u061f])(.+)", re.DOTALL)


@dataclass(frozen=True)
class Questions:
    """The task of writing up to `most` test questions about one passage."""

    grounding: Grounding
    settings: SynthesizeSettings
    most: int
    author: str
    size: int = 1

    @property
    def subject(self) -> object:
        return self.grounding.passage.content

    def attempts(self) -> Iterator[Request]:
        return (request for attempts in self._by_sentence() for request in attempts)

    def output(self, page: Page) -> Output:
        """Returns the questions that the stored replies give, at most one for each sentence."""
        found, passage = Output(), self.grounding.passage
        for attempts in self._by_sentence():
            for request in attempts:
                if (reply := page.get(request)) is None:
                    found.missing += [request] if request == attempts[0] else list(filterfalse(page.get, attempts))
                    break
                found.note_refusal(passage, reply)
                question, answer, flaw = self._parsed(cleaned(reply, request.turns[-1], passage.text))
                if flaw or any(states(answer, row["answer"]) or states(row["answer"], answer) for row in found.rows):
                    found.dropped[flaw or REPEATED] += 1
                    continue
                origin = {"source": passage.source, "title": passage.title, "passage": passage.text}
                found.rows.append({"question": question, "answer": answer, **origin, "written_by": self.author})
                break
        return found

    def flaw_in(self, request: Request, reply: Reply) -> str | None:
        """A small model writes few usable questions, so here only a reply that is no text counts against it."""
        return self.grounding.why_no_text(reply)

    def _by_sentence(self) -> Iterator[list[Request]]:
        settings = self.settings
        parts = sorted(set(self.grounding.sentences), key=lambda sentence: seed_of(settings.seed, sentence))
        for place, sentence in enumerate(parts[: self.most]):
            # The numbers are negative, so that no question has the same seed as a text.
            numbers = range(-_ATTEMPTS * (place + 1), -_ATTEMPTS * place)
            yield [
                request_about(self.grounding, settings.question_prompt, sentence, settings, number)
                for number in numbers
            ]

    def _parsed(self, reply: Reply) -> tuple[str, str, str | None]:
        """Returns a reply's question and short answer, and the reason for dropping it, if there is one."""
        passage = self.grounding.passage
        if flaw := self.grounding.why_no_text(reply):
            return "", "", flaw
        if not (parts := _ASKED.match(reply.text.strip())):
            return "", "", NO_QUESTION
        question, said = (_LABEL.sub("", " ".join(part.split())) for part in parts.groups())
        if is_question(said) or len(sentences(question)) > 1:
            return "", "", NO_QUESTION
        if flaw := self.grounding.flaw_in(reply._replace(text=f"{question} {said}")):
            return "", "", flaw
        asked = spelled(question)
        naming = {word for word in words(passage.title) if len(word) > _SHORT_WORD or not word.isascii()}
        if naming and naming.isdisjoint(words(question)) and not any(word[0].isupper() for word in asked[1:]):
            return "", "", NO_SUBJECT
        if states(said.rstrip("."), question):
            return "", "", GIVEN_AWAY
        if not (answer := _key_words(spelled(said), set(words(f"{question} {passage.title}")))):
            return "", "", NO_SHORT_ANSWER
        as_spelled = {word.casefold(): word for word in spelled(passage.text)}
        answer = " ".join(as_spelled.get(word, word) for word in words(answer))
        return question, answer, None if holds(words(passage.text), words(answer)) else NOT_IN_PASSAGE


def _key_words(said: list[str], known: set[str]) -> str | None:
    """Returns the short answer in a reply, or None if there is no single one.

    Among the words that the question lacks, that is the only name or number, or else the only short phrase.
    """
    is_sentence = len(said) > _LONGEST_ANSWER

    def kind(pair: tuple[int, str]) -> str:
        place, word = pair
        if word.casefold() in known or (len(word) <= _SHORT_WORD and word.isascii() and word[-1].islower()):
            return "filler"
        return (
            "number" if word[0].isdigit() else "name" if word[0].isupper() and (place or not is_sentence) else "plain"
        )

    runs = [(name, [word for _, word in run]) for name, run in groupby(enumerate(said), kind) if name != "filler"]
    runs = [run for run in runs if run[0] != "plain"] or runs
    return " ".join(runs[0][1]) if len(runs) == 1 and len(runs[0][1]) <= _LONGEST_ANSWER else None
