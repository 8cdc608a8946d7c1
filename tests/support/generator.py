"""A stand-in for an OpenAI-compatible server. Its texts are the passage's own words, in another order."""

import json
import random
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROMPTS = ["--set=synthesize.prompts=['write {passage}']", "--set=synthesize.question_prompt='ask {sentence}'"]


def completion(reason, **message):
    return 200, {"choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}]}


class Generator:
    def __init__(self):
        self.url, self.keys = None, set()
        self.asked, self.answered = [], []  # Each request's prompt and seed.
        self.faults = iter(())  # For the next requests: a status, "hang", a reply's text, or None for no fault.
        self.special = None  # Given a request, it may return a status and a body in place of the usual ones.
        self.at_once = self.most_at_once = 0
        self.lock = threading.Lock()

    def answer(self, request):
        prompt, seed = request["messages"][-1]["content"], request["seed"]
        with self.lock:
            self.asked.append((prompt, seed))
            self.at_once += 1
            self.most_at_once, fault = max(self.most_at_once, self.at_once), next(self.faults, None)
        time.sleep(3 if fault == "hang" else 0.005)
        with self.lock:
            self.at_once -= 1
        if self.special and (answer := self.special(request)):
            return answer
        if isinstance(fault, int) or fault == "hang":
            return 500 if fault == "hang" else fault, {"error": {"message": f"no, {' '.join(self.keys)}"}}
        kind, *words = prompt.rstrip(".").split()
        if kind == "ask":
            text = f"{' '.join(words[:-1])}? {words[-1]}"
        else:
            text = " ".join(random.Random(seed).sample(words, len(words))).replace(".", "").lower()
        self.answered.append((prompt, seed))
        message = {"role": "assistant", "content": text if fault is None else fault}
        return 200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}


@contextmanager
def serving(port=0):
    generator = Generator()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            generator.keys.add(self.headers["Authorization"].removeprefix("Bearer "))
            status, body = generator.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Retry-After", "0.01")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        generator.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield generator
        server.shutdown()


def read_rows(path):
    return (json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip())


def write_corpus_for_any_generator(path):
    """Each document has every word of the tiny models, so that whatever one of them writes keeps to its passage."""
    from tests.support.models import WORDS

    orders = (random.Random(seed).sample(WORDS, len(WORDS)) for seed in range(8))
    path.write_text("".join(json.dumps({"text": " ".join(words)}) + "\n" for words in orders))
