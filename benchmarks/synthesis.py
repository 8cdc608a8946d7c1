"""Writing the texts, beside release 0.1: `make bench-synthesis`.

The local generator writes about real paragraphs: a JSON list of objects with a `context`, or else the demo's handbook.
The other parts use the King James Bible, and a server that answers at once with each sentence's words in a new order.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.data import write_corpus
from benchmarks.released import MODULE, as_released
from benchmarks.timing import REGRAFT, report_targets, summary, timed
from benchmarks.training import MODEL, TEXT

GENERATOR = "HuggingFaceTB/SmolLM2-360M-Instruct"
PARAGRAPHS, BYTES_A_TOKEN = 3, 4.1


class Instant(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, calls = "HTTP/1.1", True, 0

    def do_POST(self):
        request, Instant.calls = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), Instant.calls + 1
        chance, subject = random.Random(request["seed"]), request["messages"][-1]["content"].rpartition("\n")[0]
        parts = re.findall(r"^\d+\. (.*)", subject, re.MULTILINE) or [subject]

        def choice():
            lines = [" ".join(chance.sample(found := re.findall(r"\w+", part.lower()), len(found))) for part in parts]
            text = json.dumps({"lines": lines}) if "response_format" in request else "\n".join(lines)
            return {"message": {"content": text}, "finish_reason": "stop"}

        body = json.dumps({"choices": [choice() for _ in range(request.get("n", 1))]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def instant_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Instant) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "instant"}
        server.shutdown()


def command(version, root, documents, **synthesize):
    settings = {"model": {"base": MODEL}, "data": {"train": str(documents)}, "output_dir": str(root)}
    (config := root.with_suffix(".json")).write_text(json.dumps(settings | {"synthesize": synthesize}))
    subprocess.run([*version, *MODULE, "data", config], check=True, capture_output=True)
    return [*version, *MODULE, "synthesize", config]


def report_of(root):
    report = json.loads((root / "synthetic/report.json").read_text())
    return report["files"]["texts"]["tokens"], report["asked"]


def local(work, versions, paragraphs):
    texts = [row["context"] for row in json.loads(paragraphs.read_text())] if paragraphs else []
    texts = random.Random(0).sample(texts or [part for part in TEXT.read_text().split("\n\n") if part], PARAGRAPHS)
    (documents := work / "paragraphs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    speeds = []
    for name, version in versions.items():
        timing = timed(command(version, root := work / f"local-{name}", documents, model=GENERATOR, times=25))
        tokens, replies = report_of(root)
        print(f"local, {name}: {tokens:,} tokens kept of {replies:,} replies; {timing}", flush=True)
        speeds.append(tokens / timing.seconds)
    faster = speeds[0] / speeds[1]
    yield "the local generator keeps 3× the tokens a second", f"{faster:.1f}×", faster >= 3


def client(work, versions, _):
    """The CPU time is without a dry run's, which is mostly the start of Python and the tokenizer."""
    write_corpus(documents := work / "small.jsonl", 30_000 * BYTES_A_TOKEN, 20)
    seconds, requests = [], []
    with instant_server() as endpoint:
        for name, version in versions.items():
            argv, Instant.calls = command(version, root := work / f"client-{name}", documents, endpoint=endpoint), 0
            start, timing = timed([*argv, "--dry-run"]), timed(argv)
            tokens, _ = report_of(root)
            print(f"client, {name}: {tokens:,} tokens in {Instant.calls:,} requests; {timing}; dry {start}", flush=True)
            seconds.append((timing.cpu_seconds - start.cpu_seconds) / tokens)
            requests.append(Instant.calls / tokens)
    cheaper, fewer = seconds[1] / seconds[0], requests[1] / requests[0]
    yield "the client takes a tenth of the CPU time for each kept token", f"1 in {cheaper:.1f}", cheaper >= 10
    yield "a server gets a tenth of the requests", f"1 in {fewer:.1f}", fewer >= 10


def large(work, versions, _):
    write_corpus(documents := work / "large.jsonl", 400_000 * BYTES_A_TOKEN, 20)
    with instant_server() as endpoint:
        dry = [
            timed([*command(version, work / f"dry-{name}", documents, endpoint=endpoint), "--dry-run"])
            for name, version in versions.items()
        ]
        first = timed(argv := command([], root := work / "done", documents, endpoint=endpoint, times=2))
    again, status = (summary([timed(words) for _ in range(3)]) for words in (argv, [REGRAFT, "status", root]))
    print(f"dry runs: {dry[0]}; released {dry[1]}\nfirst {first}; again {again}; status {status}", flush=True)
    quicker, ratio = dry[1].seconds / dry[0].seconds, again.seconds / status.seconds
    yield "a dry run on 400,000 tokens takes a tenth of the time", f"1 in {quicker:.1f}", quicker >= 10
    yield "a finished synthesis takes at most 5× `regraft status`", f"{ratio:.1f}×", ratio <= 5


PARTS = {part.__name__: part for part in (local, client, large)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--paragraphs", type=Path)
    given = parser.parse_args()
    if not shutil.which("bible") and given.parts != ["local"]:
        sys.exit("This needs the program `bible`: apt-get install bible-kjv")
    with tempfile.TemporaryDirectory() as folder:
        both = {"today": [], "released": as_released(Path(folder, "released"))}
        report_targets([target for name in given.parts for target in PARTS[name](Path(folder), both, given.paragraphs)])
