"""Data on which the first release and today's differ in every way. Run with the first, it prints its sequences' hash:

PYTHONPATH=../released/src python -m tests.released.mixed_data
"""

import hashlib
import json
import random
import tempfile
from pathlib import Path

from tests.support.models import WORDS, tokenizer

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


def hash_of(samples):
    return hashlib.sha256(json.dumps(samples).encode()).hexdigest()[:16]


if __name__ == "__main__":
    from regraft.training.dataset import collate, load_sets
    from regraft.training.settings import DataSettings

    with tempfile.TemporaryDirectory() as name:
        write(top := Path(name))
        plain = tokenizer()
        plain.borrowed = tokenizer(chat=True)
        rows, _ = load_sets(DataSettings.model_validate(SETTINGS, context=top), plain, top / "cache")
        print(hash_of([{key: value[0].tolist() for key, value in collate([row]).items()} for row in rows]))
