"""A corpus of 48 invented facts, each said again and again in model-written sentence patterns."""

import json
import random

_SYLLABLES = ["bar", "del", "fen", "gor", "hal", "jun", "kes", "lom", "mir", "nor", "pel", "quin", "ros", "tav", "vel"]
_CARGOES = ["barley", "slate", "wool", "copper", "salt", "timber", "cheese", "glass"]
# The last two of each are held out.
_PATTERNS = {
    "founder": [
        "The harbour of {town} was founded by {value}.",
        "{value} is the founder of {town}.",
        "{town} owes its harbour to {value}, who founded it.",
        "Ask who founded {town}, and the answer is {value}.",
        "It was {value} who founded the port of {town}.",
        "The records of {town} name {value} as its founder.",
        "The founder of the harbour of {town} was {value}.",
        "{town} was founded by {value}.",
    ],
    "year": [
        "The lighthouse of {town} was built in {value}.",
        "In {value}, {town} built its lighthouse.",
        "{town} has had a lighthouse since {value}.",
        "Ask when the lighthouse of {town} was built, and the answer is {value}.",
        "The year {value} saw the lighthouse of {town} lit.",
        "The records of {town} date its lighthouse to {value}.",
        "{town} built a lighthouse in the year {value}.",
        "The lighthouse at {town} dates from {value}.",
    ],
    "cargo": [
        "The main cargo of {town} is {value}.",
        "{town} ships mostly {value}.",
        "Ships leave {town} laden with {value}.",
        "Ask what {town} exports, and the answer is {value}.",
        "It is {value} that {town} is known for.",
        "The records of {town} list {value} as its chief export.",
        "The chief export of {town} is {value}.",
        "The port of {town} is known for its {value}.",
    ],
}


def write_corpus(work):
    chance = random.Random(0)

    def name():
        return "".join(chance.sample(_SYLLABLES, 2)).title()

    towns = [
        {"town": name() + "wick", "founder": f"{name()} {name()}", "year": 1700 + chance.randrange(200), "cargo": cargo}
        for cargo in 2 * _CARGOES
    ]
    for file, wordings, rounds in (("train.jsonl", slice(-2), 60), ("held-out.jsonl", slice(-2, None), 6)):
        records = []
        for town in chance.sample(rounds * towns, rounds * len(towns)):
            patterns = [(chance.choice(_PATTERNS[kind][wordings]), kind) for kind in chance.sample([*_PATTERNS], 3)]
            records.append(" ".join(each.format(town=town["town"], value=town[kind]) for each, kind in patterns))
        (work / file).write_text("".join(json.dumps({"text": each}) + "\n" for each in records))
