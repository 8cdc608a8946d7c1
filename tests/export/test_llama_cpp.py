"""With llama.cpp's own converter and programs, Ollama, and a real model.

It is the demo's winner if `make demo` has run, or DEMO_ROOT names a run. Else the base stands for a checkpoint.
"""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import transformers

from regraft import RegraftError
from regraft.checkpoints.layouts.places import JOURNAL
from regraft.core import hub
from regraft.core.process.ports import free_port
from regraft.core.process.supervisor import Command, started
from tests.support.commands import REPOSITORY, wait_until
from tests.support.llama_cpp import PROGRAMS, real_source

pytestmark = [pytest.mark.full, pytest.mark.hub]

PAIR = {"base": "HuggingFaceTB/SmolLM2-135M", "instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}
DEMO = Path(os.environ.get("DEMO_ROOT", REPOSITORY / "runs/documents-SmolLM2-135M"))
QUESTION = {"role": "user", "content": "What is the capital of France?"}


@pytest.fixture
def root(tmp_path, monkeypatch):
    if not (source := real_source()):
        pytest.skip("no package holds llama.cpp's converter, and its source could not be cloned: set LLAMA_CPP")
    monkeypatch.setenv("LLAMA_CPP", str(source))
    monkeypatch.setenv("PATH", f"{REPOSITORY}/.venv/ollama/bin:{PROGRAMS}", prepend=os.pathsep)
    try:
        base, _ = map(hub.locate, PAIR.values())
    except RegraftError as error:
        pytest.skip(str(error))
    if (DEMO / "tuned").is_dir():
        return shutil.copytree(
            DEMO, tmp_path / "run", symlinks=True, ignore=shutil.ignore_patterns("optimizer.pt", "*.export")
        )
    shutil.copytree(base, tmp_path / "run/checkpoint-1")
    return tmp_path / "run"


def test_a_winner_is_quantised_scored_as_served_and_answers_in_llama_server_and_ollama(merge, root, cli, tmp_path):
    export = {"quantize": ["Q8_0", "Q4_K_M"], "grafts": "best", "gate": True}
    scoring = {"quick": True, "max_tokens": 256, "gate": {"min_of_instruct": {"instructions": 0.5, "stops": 0.5}}}
    merge(model=PAIR, export=export, evaluate=scoring)
    best = (root / "best").resolve()
    folder, name = best.with_name(f"{best.name}.export"), best.relative_to(root).parts[0]
    own, fine, coarse = (
        json.loads((root / f".regraft/scores-v1/{name}{each}.json").read_text())["metrics"]
        for each in ("", ".Q8_0", ".Q4_K_M")
    )
    assert own.keys() == fine.keys() == coarse.keys()
    shifts = [abs(each["general_loss"]["value"] - own["general_loss"]["value"]) for each in (fine, coarse)]
    assert 0 < shifts[0] < 0.03
    assert 0 < shifts[1] < 0.2
    assert all(f"{name} as {kind}" in (root / "report.html").read_text() for kind in export["quantize"])
    for kind in export["quantize"]:
        said = cli("chat", folder / f"{kind}.gguf", "-p", QUESTION["content"], "--max-new-tokens=200", "--from-memory")
        assert "Paris" in said
        assert "cut off" not in said

    address = f"127.0.0.1:{free_port()}"
    env = {
        "OLLAMA_HOST": address,
        "HOME": str(tmp_path),
        "OLLAMA_MODELS": str(tmp_path / "models"),
        "OLLAMA_NO_CLOUD": "1",
    }
    with (
        started(Command(["ollama", "serve"], env)),
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=300) as http,
    ):

        def is_up():
            with suppress(httpx.TransportError):
                return http.get("/").is_success

        wait_until(is_up, interval=0.2)
        subprocess.run(["ollama", "create", "ours", "-f", folder / "Q8_0.Modelfile"], env=os.environ | env, check=True)
        words = transformers.AutoTokenizer.from_pretrained(best)
        earlier = [{"role": role, "content": 'Say "hi".'} for role in ("system", "user", "assistant")]
        for messages in ([QUESTION], [*earlier, QUESTION]):
            request = {"model": "ours", "messages": messages, "stream": False, "options": {"temperature": 0}}
            shown = http.post("/api/chat", json=request | {"_debug_render_only": True})
            assert shown.is_success, shown.text
            assert shown.json()["_debug_info"]["rendered_template"] == words.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        reply = http.post("/api/chat", json=request | {"messages": [QUESTION]}).json()
        assert ("Paris" in reply["message"]["content"], reply["done_reason"]) == (True, "stop")


def test_llama_server_writes_several_lists_for_each_request(root, cli, tmp_path):
    cli("export", PAIR["instruct"], "--out", file := tmp_path / "writer.gguf", "--quantize", "Q8_0")
    port = free_port()
    start = f"llama-server -m {file} --jinja --host 127.0.0.1 --port {port} --parallel 8 --ctx-size 8192"
    endpoint = {"url": f"http://127.0.0.1:{port}/v1", "model": "writer", "concurrency": 1, "start": start}
    settings = {"synthesize": {"model": None, "endpoint": endpoint, "times": 10, "min_tokens": 0}, "data.replay": 0}
    settings |= {"output_dir": str(out := tmp_path / "out"), "tune": None, "evaluate": None}
    settings["data.train"] = "demo/documents/quillmoor-ferry.md"
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    output = cli("synthesize", REPOSITORY / "configs/documents.yaml", *flags)
    assert ("the server is stopped" in output, "does not take" in output) == (True, False)
    report = json.loads(cli("synthesize", REPOSITORY / "configs/documents.yaml", *flags, "--json"))
    assert report["files"]["texts"]["barren"] == 0
    replies = [
        json.loads(line) for page in (out / JOURNAL).rglob("*.jsonl") for line in page.read_text().split("\n")[1:]
    ]
    # The note has three sentences, and so small a model keeps to three lines only if the format makes it.
    assert sum(text.count("\n") == 2 for _, text, _ in replies) > len(replies) / 2
