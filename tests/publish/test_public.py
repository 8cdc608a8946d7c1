"""Nothing that is published names a local folder."""

import json
from dataclasses import replace

import pytest
import transformers

from regraft import verify_output
from regraft.core import hub
from regraft.graft.manifest import read_manifest
from regraft.graft.public import files_published_differently, public_config, public_files, without_paths
from regraft.run.attempts import AttemptRecord
from regraft.stages.destinations.receipts import Receipts
from regraft.stages.publish.model_card import model_card
from tests.support.llama_cpp import stand_in
from tests.support.models import add_checkpoint, assert_same, edit_json, load_whole, moved, save, snapshot, weights

NAMES = ["checkpoint-1", "checkpoint-2"]


@pytest.fixture
def home(tmp_path):
    return tmp_path / "Ada Quill, [x]"


@pytest.fixture
def family(shared_family, home):
    """Its configs name their folders, as transformers 4 saved them, and its grafts get warnings that do too."""
    family = shared_family.copy_to(home)
    family = replace(family, base=family.base.rename(home / "Quill-base"))
    (family.instruct / "chat_template.jinja").rename(home / "template")
    edit_json(family.checkpoint / "config.json", _name_or_path="Quill/base", teacher=f"{home}/teacher")
    edit_json(family.instruct / "config.json", teacher=f"{home}/another")
    edit_json(family.instruct / "tokenizer_config.json", name_or_path=str(home), vocab_file=f"{home}/vocab.json")
    return family


@pytest.fixture
def root(family, home):
    for step in (1, 2):
        add_checkpoint(home / "run", family, step, max_steps=2)
    return home / "run"


@pytest.fixture
def to(tmp_path):
    return tmp_path / "published"


def leaks(to, tmp_path):
    words = (b"Quill", b"Ada", tmp_path.name.encode())
    return [name for name, content in snapshot(to).items() if any(word in content for word in words)]


@pytest.mark.parametrize("is_blend", [False, True])
def test_a_published_graft_names_no_folder_and_still_verifies_loads_and_ungrafts(
    merge, cli, family, root, home, to, tmp_path, is_blend
):
    further = save(moved(load_whole(family.base), 0.002, 5), home / "Quill-safety")
    graft = {"domain_scale": 0.8, "plus": [{"model": further, "scale": 0.5}]} if is_blend else {}
    trained, local, there = weights(root / NAMES[0]), root / NAMES[0] / "residued", to / NAMES[0]
    merge(graft=graft, publish={"to": to}, retention={"undo": "exact"})
    assert leaks(to, tmp_path) == []
    manifest = verify_output(local)
    assert (manifest.inputs["base"].location, str(home) in manifest.report.warnings[0]) == (str(family.base), True)
    published = verify_output(there)
    assert len(published.report.warnings) == len(manifest.report.warnings)
    assert not any(hub.is_hub_id(each.pinned) for each in published.inputs.values())
    assert "base_model" not in (there / "README.md").read_text()
    differing = {name for name, content in snapshot(local).items() if (there / name).read_bytes() != content}
    assert differing == {"regraft.json", "merge.log", "config.json", "tokenizer_config.json"}
    assert differing == set(files_published_differently(local, manifest))
    assert public_files(there, published) == {}

    cli("verify", f"file://{there}")
    load_whole(there)
    assert transformers.AutoTokenizer.from_pretrained(there).encode("w1") == [7]
    cli("ungraft", there, "--record", next(local.parent.glob("residued.undo-*")), "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), trained)
    approximate = ["ungraft", there, "--approximate", "--out", tmp_path / "near"]
    assert "--base" in cli(*approximate, status=1)
    cli(*approximate, "--base", family.base, "--instruct", family.instruct, *["--plus-model", further] * is_blend)


@pytest.mark.full
def test_the_tuned_model_and_the_exports_name_no_folder(merge, family, home, to, tmp_path):
    (home / "template").rename(family.instruct / "chat_template.jinja")
    (text := home / "held-out.txt").write_text("w1 w2 w3 w4 " * 20)
    evaluate = {"domain": text, "quick": True, "max_new_tokens": 2, "gate": {}}
    merge(evaluate=evaluate, tune={"trials": 2, "keep": 0}, publish={"to": to})
    merge(export={"llama_cpp": stand_in(home / "llama.cpp")}, publish={"to": to})
    assert {"tuned/regraft.json", f"{NAMES[0]}/gguf/BF16.gguf"} <= snapshot(to).keys()
    assert leaks(to, tmp_path) == []


def test_an_edit_after_publishing_does_not_void_the_copy(merge, root, to, cli):
    merge(publish={"to": to})
    before = snapshot(to)
    edit_json(root / NAMES[0] / "residued/config.json", note="mine")
    merge(publish={"to": to})
    assert snapshot(to) == before
    assert all(row["published"] for row in json.loads(cli("status", root, "--json"))["checkpoints"])


def test_a_copy_with_paths_from_an_earlier_release_counts_and_is_mended_only_if_it_is_sent_again(
    merge, root, to, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("regraft.stages.publish.sending.public_files", lambda graft, manifest: {})
        merge(publish={"to": to})
    times = {path: path.stat().st_mtime_ns for path in to.rglob("*")}
    merge(publish={"to": to})
    assert times == {path: path.stat().st_mtime_ns for path in to.rglob("*")}
    for name in NAMES:
        Receipts(root).forget_published(name)
    merge(publish={"to": to})
    assert (times.keys(), leaks(to, tmp_path)) == ({*to.rglob("*")}, [])
    assert all(path.stat().st_mtime_ns == times[path] for path in to.rglob("*.safetensors"))
    verify_output(to / NAMES[0])


def test_the_card_shows_no_label_path_or_secret_of_the_training(merge, root):
    merge()
    args = {"learning_rate": 0.5, "run_name": "Ada-on-gpu7", "logging_dir": "Ada", "push_to_hub_token": "hf_Ada12345"}
    about = {"id": "1", "started": "now", "from_step": 0, "versions": {}, "hardware": "", "launch": ""}
    attempt = AttemptRecord(**about, fingerprints={"model.base": "/home/Ada/b"}, settings={"train": {"args": args}})
    card = model_card("it", read_manifest(root / NAMES[0] / "residued"), {}, None, "", [attempt]).decode()
    assert ("learning_rate 0.5" in card, "Ada" in card) == (True, False)


@pytest.mark.parametrize(
    ("text", "public"),
    [
        (
            "/m/base/a.safetensors: is odd, unlike /m/base.",
            "/<local>/base/a.safetensors: is odd, unlike /<local>/base.",
        ),
        ("/m/base-of-ada is odd", "/<local> is odd"),
        ("it is (/home/Ada Quill/.cache/hub/a.bin). Check it", "it is (/<local>). Check it"),
        ("x is ['~/ada/b'] or C:\\Users\\ada\\b here", "x is ['/<local> here"),
        ("owner/name@main, global_step3/a.pt, 1 / 2 and https://example.org/a", None),
    ],
)
def test_paths_are_taken_out_of_a_text(text, public):
    assert without_paths(text, {"/m/base": "/<local>/base"}) == (public or text)


def test_a_config_keeps_tokens_templates_and_hub_ids_that_look_like_paths():
    kept = {"chat_template": "/mnt/data/x", "eos_token": "/end", "added_tokens_decoder": {"7": {"content": "/think"}}}
    kept |= {"vision_config": {"_name_or_path": "openai/clip"}, "auto_map": {"AutoModel": "a/b--code.Model"}}
    content = json.dumps(kept).encode()
    assert public_config("config.json", content) == content
    local = {"text_config": {"_name_or_path": "runs/ada/base"}, "base_model_name_or_path": "../ada", "x": ["/ada/b"]}
    public = json.loads(public_config("config.json", json.dumps(kept | local).encode()))
    assert public == kept | {"text_config": {}, "x": ["/<local>"]}
