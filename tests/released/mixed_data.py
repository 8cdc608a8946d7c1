"""Data of which the first release read other files than regraft reads today."""

import json
import random

from tests.support.models import WORDS

SETTINGS = {
    "train": [{"path": "./mixed", "weight": 3}, {"path": "chats.jsonl", "weight": 1}],
    "validation_fraction": 0.2,
    "max_length": 16,
}


def write(folder):
    words = random.Random(0)

    def text():
        return " ".join(words.choices(WORDS, k=words.randrange(3, 30)))

    def chat():
        return {"messages": [{"role": role, "content": text()[:11]} for role in ("user", "assistant") * 2]}

    (folder / "mixed").mkdir()
    for name in ("train.jsonl", "test.jsonl"):
        rows = [{"text": text()} for _ in range(20)] + [{"text": "w1 </s>"}, chat()]
        (folder / "mixed" / name).write_text("\n".join(map(json.dumps, 2 * rows)), encoding="utf-16")
    for name in ("notes.md", "page.html", "README.md"):
        (folder / "mixed" / name).write_text(text())
    (folder / "chats.jsonl").write_text("\n".join(json.dumps(chat()) for _ in range(9)))
