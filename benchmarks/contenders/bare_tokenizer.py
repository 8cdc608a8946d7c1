"""`bare_tokenizer.py MODEL FILE`: encodes a JSONL file on all cores, by the fastest call, and keeps nothing."""

import json
import sys
from itertools import islice

from tokenizers import Tokenizer

tokenizer, count = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json"), 0
with open(sys.argv[2], encoding="utf-8") as file:
    while texts := [json.loads(line)["text"] for line in islice(file, 1000)]:
        count += sum(map(len, tokenizer.encode_batch_fast(texts, add_special_tokens=False)))
print(count)
