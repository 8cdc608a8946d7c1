import json
import os
import threading
from http.server import ThreadingHTTPServer

import pytest
import yaml

from regraft import RegraftError, graft_checkpoint
from regraft.stages.export.modelfile import modelfile_settings
from tests.support.llama_cpp import handler, stand_in
from tests.support.models import add_checkpoint, build, edit_json, flip_byte, save, snapshot, tokenizer, with_source
from tests.support.talking import make_talking_family

NAMES = ["checkpoint-9", "checkpoint-10", "checkpoint-100"]
QUICK = {"quick": True, "max_new_tokens": 4}


@pytest.fixture
def llama(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP", str(folder := stand_in(tmp_path / "llama.cpp")))
    return folder


def calls(llama):
    found = (llama / "calls").read_text().split() if (llama / "calls").exists() else []
    (llama / "calls").unlink(missing_ok=True)
    return found


def exported(root):
    return {each.parent.parent.name for each in root.glob("*/residued.export/regraft-export.json")}


def test_a_file_is_written_with_its_template_and_modelfile_and_verified(cli, llama, family, tmp_path):
    graft_checkpoint(family.checkpoint, tmp_path / "graft", **family.pair)
    out = tmp_path / "new/my {ftype} model.gguf"
    for _ in range(2):
        cli("export", tmp_path / "graft", "--to", "gguf", "--out", out, "--quantize", "q8_0")
    assert out.read_bytes().endswith(b"Q8_0")
    assert (tmp_path / "graft/chat_template.jinja").read_bytes() in out.read_bytes()
    assert out.with_suffix(".Modelfile").read_text().startswith(f"FROM ./{out.name}\nTEMPLATE")
    assert len(os.listdir(out.parent)) == 3
    cli("verify", out)
    flip_byte(out)
    assert out.name in cli("verify", out, status=1)


@pytest.mark.parametrize("program", ["convert_hf_to_gguf.py", "llama-quantize"])
def test_a_failure_leaves_the_earlier_file_and_nothing_else(cli, llama, family, tmp_path, program):
    cli("export", family.instruct, "--out", out := tmp_path / "new/model.gguf")
    before = snapshot(out.parent)
    (llama / "fail").write_text(program)
    said = cli("export", family.instruct, "--out", out, "--quantize=Q8_0", status=1)
    assert f"{program} exited with status 1 (main: failed to do it)" in said
    assert snapshot(out.parent) == before


def test_what_is_wrong_is_said_before_anything_is_written(cli, llama, family, tmp_path, monkeypatch):
    command = ["export", family.instruct, "--out", out := tmp_path / "model.gguf"]
    assert "has no type Q4. It has Q2_K" in cli(*command, "--quantize=Q4", status=2)
    assert "one file has one type" in cli(*command, "--quantize=Q8_0,Q2_K", status=2)
    assert "holds no convert_hf_to_gguf.py" in cli(*command, "--llama-cpp", tmp_path, status=1)
    assert "llama-quantize: is not in" in cli(*command, "--quantize=Q8_0", "--set=export.programs=/nowhere", status=1)
    out.write_text("mine")
    assert "not as regraft wrote it" in cli(*command, status=2)
    monkeypatch.delenv("LLAMA_CPP")
    assert "--llama-cpp" in cli(*command, status=2)
    assert (out.read_text(), calls(llama)) == ("mine", [])


def test_preflight_asks_the_converter_about_the_model(cli, llama, family, tmp_path):
    (tmp_path / "data.txt").write_text("w1 w2 w3 " * 500)
    config = {"model": {key: str(each) for key, each in family.pair.items()}, "output_dir": "out", "export": {}}
    (path := tmp_path / "run.yaml").write_text(
        yaml.safe_dump(config | {"data": {"train": "data.txt", "max_length": 8}})
    )
    assert "llama.cpp knows" in cli("preflight", path)
    edit_json(family.instruct / "config.json", architectures=["NewForCausalLM"])
    assert "NewForCausalLM is not supported" in cli("preflight", path, status=1)


@pytest.mark.parametrize("apart", [False, True])
def test_each_graft_is_exported_once_published_and_pruned_with_it(merge, llama, root, cli, tmp_path, apart):
    home, there = tmp_path / "grafts" if apart else root, tmp_path / "published"
    folders = [home / (f"{name}.export" if apart else f"{name}/residued.export") for name in NAMES]
    settings = {
        "export": {"quantize": ["Q8_0", "BF16"]},
        "publish": {"to": str(there)},
        "out": str(home) if apart else None,
    }
    merge(**settings)
    assert len(calls(llama)) == 9
    for name, folder in zip(NAMES, folders, strict=True):
        assert len(os.listdir(folder)) == 5
        assert (there / name / "gguf/Q8_0.gguf").read_bytes() == (folder / "Q8_0.gguf").read_bytes()
        cli("verify", folder)
    assert [each["export"] for each in json.loads(cli("status", home, "--json"))["checkpoints"]] == [*map(str, folders)]
    (folders[0] / "Q8_0.Modelfile").write_text("mine")
    merge(**settings, retention={"grafts": {"latest": 1}, "prune_final_grafts": True})
    assert calls(llama) == []
    assert (os.listdir(folders[0]), folders[1].exists(), len(os.listdir(folders[2]))) == (["Q8_0.Modelfile"], False, 5)
    cli("verify", f"file://{there}/{NAMES[1]}")
    flip_byte(there / NAMES[1] / "gguf/BF16.gguf")
    assert "BF16.gguf" in cli("verify", f"file://{there}/{NAMES[1]}", status=1)


def test_an_export_is_redone_for_another_graft_or_type_or_after_damage_and_keeps_edits(merge, llama, root, caplog):
    folder, best = root / "checkpoint-100/residued.export", {"grafts": "best"}
    merge(export=best)
    assert exported(root) == {"checkpoint-100"}
    first = (folder / "BF16.gguf").read_bytes()
    (folder / "BF16.gguf").write_bytes(first[::-1])
    merge(export=best)
    assert (folder / "BF16.gguf").read_bytes() == first
    merge(graft={"scale": 0.5})
    assert "of an earlier graft: do not serve it" in caplog.text
    merge(graft={"scale": 0.5}, export=best)
    assert (folder / "BF16.gguf").read_bytes() != first
    (folder / "BF16.Modelfile").write_text("mine")
    merge(graft={"scale": 0.5}, export=best | {"quantize": "Q8_0"})
    assert [each.name for each in folder.glob("*.gguf")] == ["Q8_0.gguf"]
    assert "mine" in [each.read_text() for each in folder.parent.glob("*.old-*/BF16.Modelfile")]


def test_a_failed_export_is_a_failure_and_holds_its_source_in_every_command(merge, llama, root, cli, tmp_path):
    (llama / "fail").write_text("llama-quantize")
    with pytest.raises(RegraftError, match=r"3 failed(.|\n)*the export of checkpoint-9"):
        merge(export={"quantize": "Q8_0"}, retention={}, publish={"to": str(tmp_path / "there")})
    assert "an export is still to come" in cli("clean", root, "--set=retention.allow_unpublished=true")
    assert (len(with_source(root)), [*root.glob("*/*export*")], [*tmp_path.glob("there/checkpoint*")]) == (3, [], [])


def test_the_gate_can_apply_to_what_is_served(merge, llama, cli, states, tmp_path):
    talking, root = make_talking_family(tmp_path / "talking"), tmp_path / "talking/run"
    for step in (1, 2):
        add_checkpoint(root, talking, step)

    def run(**export):
        scored = {"evaluate": QUICK | {"gate": {"min": {"stops": 0.5}}}, "graft": {"domain_scale": 0.5}}
        merge(root=root, model=talking.pair, export=export, retention={}, **scored)

    with pytest.raises(RegraftError, match=r"as Q2_K, stops is 0\.000, below 0\.500"):
        run(quantize=["Q8_0", "Q2_K"])
    assert [*states(root).values()] == ["gated", "gated"]
    assert not (root / "best").exists()
    cli("clean", root)
    assert len(with_source(root)) == 2
    assert "checkpoint-2 as Q2_K" in (root / "report.html").read_text()
    calls(llama)
    run(quantize=["Q8_0", "Q2_K"], gate=False)
    assert ([*states(root).values()], calls(llama)) == (["final", "grafted"], [])
    assert (root / "best").exists()


@pytest.fixture
def url(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler(False, getattr(request, "param", ["ours"]))) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_server_is_scored_and_talked_to_beside_a_folder(cli, url, family):
    (scores,) = json.loads(cli("evaluate", url, "--quick", "--json"))
    assert (scores["metrics"]["stops"]["value"], [*scores["metrics"]]) == (1, ["instructions", "stops"])
    assert "w9 ours 2" in cli("chat", f"{url}/v1", family.instruct, "-p", "w1", "--system", "w2", "--max-new-tokens=2")


@pytest.mark.parametrize("url", [["one", "two"]], indirect=True)
def test_a_server_with_several_models_needs_a_name_and_no_secret_is_echoed(cli, url):
    assert "serves one, two" in cli("chat", url, "-p", "w1", status=2)
    assert "w9 two 1" in cli("chat", f"{url}#two", "-p", "w1")
    assert "hunter2" not in cli("evaluate", url.replace("//", "//me:hunter2@"), status=2)


def test_a_gguf_that_does_not_load_is_an_error(cli, llama, tmp_path):
    (file := tmp_path / "model.gguf").write_text("<html>")
    assert "is no GGUF file" in cli("chat", file, "-p", "w1", status=1)
    file.write_text("GGUF")
    assert "w9 model 1" in cli("chat", file, "-p", "w1")
    assert "cut short or damaged" in cli("evaluate", file, status=1)
    (llama / "fail").write_text("llama-server")
    assert "llama-server exited with status 1" in cli("chat", file, "-p", "w1", status=1)


def test_a_template_that_does_more_than_join_turns_is_not_guessed_at(tmp_path, caplog):
    words = tokenizer(chat=True)
    words.chat_template = "{% for each in messages %}{{ messages | length }} {{ each.content }}{% endfor %}"
    assert "TEMPLATE" not in modelfile_settings(save(build(), tmp_path, words))
    assert "the Modelfile has no TEMPLATE" in caplog.text
