"""`regraft data` on 1 GB of JSONL, against the bare tokenizer, and its memory at three sizes: `make bench-data`.

A document is 20 verses of the King James Bible, drawn at random. One in a hundred is an earlier one, with a verse more.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import CONTENDERS, REGRAFT, report_targets, timed
from benchmarks.training import MODEL

AUDIT = """import os, sys
sys.addaudithook(lambda event, words: event == "open" and str(words[0]).endswith(".jsonl") and os._exit(9))
"""


def write_corpus(path, size, verses_each):
    """Returns how many documents it has."""
    listed = subprocess.check_output(["bible", "-f", "Gen1:1-Rev22:21"], text=True).splitlines()
    verses, chance, count, text = [each.split(" ", 1)[1] for each in listed], random.Random(0), 0, ""
    with path.open("w") as file:
        while file.tell() < size:
            count += 1
            text = " ".join(chance.choices(verses, k=verses_each) if count % 100 else [text, verses[0]])
            print(json.dumps({"text": text}), file=file)
    return count


def prepare(work, name, *flags, env=None):
    settings = {"model": {"base": MODEL}, "data": {"train": f"{name}.jsonl"}, "output_dir": name}
    (work / "run.json").write_text(json.dumps(settings))
    timing = timed([REGRAFT, "data", work / "run.json", *flags], env=env)
    print(name, *flags, timing, flush=True)
    return timing


def main(work):
    locate = f"from regraft.core import hub; print(hub.locate({MODEL!r}))"
    model = subprocess.check_output([sys.executable, "-c", locate])
    sizes = {"100MB": (10**8, 20), "1GB": (10**9, 20), "one-record": (1, 77_000), "short": (10**8, 1)}
    counts = {name: write_corpus(work / f"{name}.jsonl", *each) for name, each in sizes.items()}
    bare = timed([sys.executable, CONTENDERS / "bare_tokenizer.py", model.decode().strip(), work / "1GB.jsonl"])
    print("the bare tokenizer", bare, counts, flush=True)
    first = {name: prepare(work, name) for name in ("1GB", "100MB", "one-record")}
    ratio, peaks = first["1GB"].seconds / bare.seconds, [each.peak_mb for each in first.values()]
    (work / "sitecustomize.py").write_text(AUDIT)
    again = prepare(work, "1GB", env=os.environ | {"PYTHONPATH": f"{work}:{os.environ.get('PYTHONPATH', '')}"})
    # With the tokens at hand, and the groups not, the peak is that of finding duplicates.
    prepare(work, "short")
    for path in work.glob("*/.regraft/tokens/groups-*"):
        path.unlink()
    few, many = (prepare(work, name, "--set=data.deduplicate=true").peak_mb for name in ("100MB", "short"))
    print(f"deduplication: {1e6 * (many - few) / (counts['short'] - counts['100MB']):.0f} bytes a document")
    return [
        ("1 GB: at most 1.3× the bare tokenizer", f"{ratio:.2f}×", ratio <= 1.3),
        ("memory is the same within 20%", f"{max(peaks) / min(peaks) - 1:.0%}", max(peaks) <= 1.2 * min(peaks)),
        ("a second run, which may open no source", f"{again.seconds:.0f} s", again.seconds < first["1GB"].seconds / 10),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/data"), help="needs 3 GB")
    folder = parser.parse_args().work.resolve()
    if not shutil.which("bible"):
        sys.exit("This needs the program `bible`: apt-get install bible-kjv")
    folder.mkdir(parents=True)
    try:
        targets = main(folder)
    finally:
        shutil.rmtree(folder)
    report_targets(targets)
