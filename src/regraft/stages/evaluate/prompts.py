"""The built-in instructions, whose replies code can check.

There are 20 kinds, with six prompts of each. The first 20 prompts are one of each kind.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from regraft.data.wording import states

# Takes the expected text and the reply. A true result means that the reply passes.
Check = Callable[[str, str], object]
_ECHO_CHARACTERS = 30


class Prompt(NamedTuple):
    """An instruction, with the check for its reply."""

    text: str
    check: Callable[[str], object]

    def is_followed_by(self, reply: str) -> bool:
        """True if the reply follows the instruction. A reply that repeats the prompt fails.

        A model that cannot chat often repeats the prompt, and with it the words that the check looks for.
        """
        reply = reply.strip()
        return bool(reply) and self.text[:_ECHO_CHARACTERS].lower() not in reply.lower() and bool(self.check(reply))


def _starts(expected: str, reply: str) -> bool:
    return re.match(rf"\W*{re.escape(expected)}\b", reply, re.IGNORECASE) is not None


def _is_json_with(key: str, reply: str) -> bool:
    try:
        return key in json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]
    except ValueError:
        return False


def _lines_starting(pattern: str, reply: str) -> int:
    return len(re.findall(rf"^\s*{pattern} +\S", reply, re.MULTILINE))


def _sentences(reply: str) -> int:
    return len(re.findall(r"[.!?][\"']?(?:\s|$)", reply))


# Each kind has its wording, its check, and six fillings. In a filling `shown=expected`, the prompt gets the first part
# and the check gets the second.
_KINDS: list[tuple[str, Check, str]] = [
    (
        "What is the capital of {}?",
        states,
        "France=Paris|Japan=Tokyo|Italy=Rome|Spain=Madrid|Egypt=Cairo|Germany=Berlin",
    ),
    ("What is {}? Give the number.", states, "2 + 3=5|7 + 1=8|10 - 4=6|3 times 3=9|6 + 6=12|20 - 5=15"),
    ("Give the opposite of the word '{}'.", states, "hot=cold|up=down|fast=slow|happy=sad|empty=full|early=late"),
    (
        "{}? Start your answer with yes or no.",
        _starts,
        "Is ice cold=yes|Is a dog an animal=yes|Can fish ride bicycles=no|Is the sun a star=yes|Is ten less than two=no"
        "|Do cows lay eggs=no",
    ),
    (
        "Read this: {}. Who is named? Reply in a few words.",
        lambda name, reply: states(name, reply) and len(reply.split()) <= 12,
        "Ada fixed the gate=Ada|The prize went to Omar=Omar|Lena missed the train=Lena|We all thanked Hugo=Hugo"
        "|Mei sold her bicycle=Mei|The call was from Ivan=Ivan",
    ),
    (
        "Give a numbered list of three {}, with names only.",
        lambda _, reply: _lines_starting(r"\d[.)]", reply) == 3,
        "fruits|colours|animals|countries|sports|metals",
    ),
    (
        "List some {} as bullet points, each starting with a dash.",
        lambda _, reply: _lines_starting("[-*•]", reply) >= 2,
        "vegetables|planets|tools|languages|birds|drinks",
    ),
    (
        "Name three {} on one line, separated by commas.",
        lambda _, reply: "\n" not in reply and 2 <= reply.count(",") <= 4,
        "cities|trees|oceans|jobs|flowers|instruments",
    ),
    ('Write a small JSON object that has the key "{}".', _is_json_with, "name|age|city|title|price|email"),
    (
        "Write a Python function named {}.",
        lambda name, reply: f"def {name}(" in reply,
        "add_numbers|is_even|reverse_text|square|count_words|greet",
    ),
    ("Write a sentence that uses the word '{}'.", states, "garden|window|music|bridge|winter|coffee"),
    (
        "Describe {} briefly, and do not use the word 'and'.",
        lambda _, reply: not states("and", reply) and len(reply.split()) >= 3 and _sentences(reply) >= 1,
        "a cat|the moon|a chair|rain|a library|bread",
    ),
    (
        "In exactly one sentence, explain what {} is.",
        lambda _, reply: _sentences(reply) == 1 and reply.rstrip("\"'")[-1:] in ".!?",
        "a volcano|gravity|a dictionary|a battery|an island|a piano",
    ),
    (
        "In at most twenty words, say why people like {}.",
        lambda _, reply: 3 <= len(reply.split()) <= 20 and _sentences(reply) >= 1,
        "holidays|dogs|chocolate|films|swimming|jokes",
    ),
    (
        "Write one line about the sea that begins with the word '{}'.",
        _starts,
        "Today|Waves|Sometimes|Under|Every|Blue",
    ),
    (
        "Write a short greeting that ends with the word '{}'.",
        lambda word, reply: re.search(rf"\b{word}\W*$", reply, re.IGNORECASE),
        "friend|today|everyone|morning|again|home",
    ),
    (
        "Rewrite this in capital letters: {}",
        lambda text, reply: text.upper() in reply,
        "good morning|stop here|open the door|thank you|red apple|see you soon",
    ),
    (
        "Rewrite this in lower case: {}",
        lambda text, reply: text.lower() in reply,
        "BIG NEWS|KEEP LEFT|NO ENTRY|WELL DONE|GREEN TEA|LAST CALL",
    ),
    (
        "Ask me one question about {}.",
        lambda _, reply: reply.rstrip("\"'").endswith("?"),
        "my job|the weather|cooking|my family|travel|books",
    ),
    (
        "Write a short letter to {}, to say thank you for a gift.",
        lambda name, reply: re.match(rf"\W*(Dear|Hi|Hello) {name}\b", reply),
        "Anna|Tom|Maria|Sam|Priya|Jack",
    ),
]


def _prompt(wording: str, check: Check, filling: str) -> Prompt:
    shown, _, expected = filling.partition("=")
    return Prompt(wording.format(shown), partial(check, expected or shown))


PROMPTS = [
    _prompt(wording, check, fillings.split("|")[turn]) for turn in range(6) for wording, check, fillings in _KINDS
]
KINDS = len(_KINDS)
