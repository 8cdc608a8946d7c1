"""llama.cpp for the tests: the real one if it is here, and stand-ins with its programs' arguments and ways to fail."""

import json
import os
import shutil
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parents[2] / ".venv/llama.cpp/bin"


def real_source():
    return next(
        (
            each
            for each in (os.environ.get("LLAMA_CPP"), PROGRAMS.parent / "source")
            if each and Path(each, "convert_hf_to_gguf.py").is_file()
        ),
        None,
    )


def stand_in(folder):
    """A file `fail` in it, with a program's name, makes that one fail. Each call is a line in `calls`."""
    (folder / "build/bin").mkdir(parents=True)
    for name in ("convert_hf_to_gguf.py", "build/bin/llama-quantize", "build/bin/llama-server"):
        (folder / name).write_text(f"#!{sys.executable} -S\nHOME = {str(folder)!r}\n{Path(__file__).read_text()}")
        (folder / name).chmod(0o755)
    return folder


def convert(model, *options):
    config, settings = (json.loads(Path(model, each).read_text()) for each in ("config.json", "tokenizer_config.json"))
    if config["architectures"] != ["LlamaForCausalLM"]:
        sys.exit(f"ERROR:hf-to-gguf:Model {config['architectures'][0]} is not supported")
    weights = b"" if "--vocab-only" in options else Path(model, "model.safetensors").read_bytes()
    out = dict(each.partition("=")[::2] for each in options)["--outfile"]
    Path(out).write_bytes(
        b"GGUF" + (config.get("_name_or_path", "") + settings.get("chat_template", "")).encode() + weights
    )


def quantize(*arguments):
    if arguments == ("--help",):
        sys.exit("  10  or  Q2_K    :  2.96G\n  15  or  Q4_K_M  :  4.58G\n   7  or  Q8_0    :  7.96G")
    with open(shutil.copyfile(*arguments[:2]), "ab") as file:
        file.write(arguments[2].encode())


def handler(is_ruined, models=("ours",)):
    """It says w9 and stops, unless it is ruined."""
    from http.server import BaseHTTPRequestHandler  # Imported here, so that the other stand-ins start quickly.

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(json.dumps({"data": [{"id": each} for each in models]}))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            said = {"content": f"w9 {request['model']} {len(request['messages'])}" if request.get("stream") else "w9"}
            body = json.dumps(
                {"choices": [{"message": said, "delta": said, "finish_reason": "length" if is_ruined else "stop"}]}
            )
            self.send(f"data: {body}\n\ndata: [DONE]\n\n" if request.get("stream") else body)

        def send(self, body):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    return Handler


def serve(*arguments):
    from http.server import ThreadingHTTPServer

    port, model = (arguments[arguments.index(flag) + 1] for flag in ("--port", "--model"))
    ThreadingHTTPServer(("127.0.0.1", int(port)), handler(Path(model).read_bytes().endswith(b"Q2_K"))).serve_forever()


if __name__ == "__main__":
    home, name = Path(globals()["HOME"]), Path(sys.argv[0]).name
    if "--help" not in sys.argv:
        with (home / "calls").open("a") as calls:
            print(name, file=calls)
        if (home / "fail").exists() and (home / "fail").read_text() == name:
            Path(sys.argv[2]).write_text("half") if name == "llama-quantize" else None
            sys.exit("main: failed to do it")
    {"convert_hf_to_gguf.py": convert, "llama-quantize": quantize, "llama-server": serve}[name](*sys.argv[1:])
