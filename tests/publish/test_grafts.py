import json
import shutil
from types import SimpleNamespace

import pytest
import yaml

from regraft import RegraftError, verify_output
from regraft.core.errors import InputError, UsageError
from regraft.graft.manifest import read_manifest
from regraft.graft.public import public_files
from regraft.run.scores import MARKING, Measure, Scores, content_key, write_scores
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.destinations.transfer import reaching
from regraft.stages.evaluate.settings import EvaluateSettings
from regraft.stages.evaluate.suite import EvalSuite
from regraft.stages.publish.model_card import model_card
from tests.support.hub import READ_TOKEN, REPOSITORY, TOKEN, serving_hub
from tests.support.models import flip_byte, load_whole, snapshot

NAMES = ["checkpoint-9", "checkpoint-10", "checkpoint-100"]


@pytest.fixture
def to(tmp_path):
    return tmp_path / "published"


@pytest.fixture
def hub(monkeypatch):
    with serving_hub() as fake:
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield fake


def score(root, **losses):
    """Verdicts, as an earlier evaluation left them. None fails the gate."""
    for name, loss in losses.items():
        name = name.replace("_", "-")
        card = Scores(
            metrics={"domain_loss": Measure(value=loss or 0, low=0, high=9)},
            model=content_key(read_manifest(root / name / "residued")),
            gate_failures=[] if loss else ["it is broken"],
            judged_with=EvalSuite.of(EvaluateSettings()).verdict_key(),
            measured_with=EvalSuite.of(EvaluateSettings()).measuring_key(),
            marking=MARKING,
        )
        write_scores(root, name, card)


def test_each_graft_is_published_once_with_its_card_and_then_cleaned_up(merge, root, to, cli, states):
    merge(publish={"to": to}, retention={})
    for name in NAMES:
        assert content_key(verify_output(to / name)) == content_key(read_manifest(root / name / "residued"))
        assert max((to / name).iterdir(), key=lambda path: (path.stat().st_mtime_ns, path.name)).name == "regraft.json"
    load_whole(to / NAMES[0])
    card = (to / NAMES[0] / "README.md").read_text()
    assert "| instruct | instruct |" in card
    assert str(root) not in card
    assert list(states(root).values()) == ["final", "final", "grafted"]
    assert f"published: {to / NAMES[0]}" in cli("status", root)
    times = {path: path.stat().st_mtime_ns for path in to.rglob("*")}
    merge(publish={"to": to})
    assert times == {path: path.stat().st_mtime_ns for path in to.rglob("*")}

    assert "verified" in cli("verify", f"file://{to}/{NAMES[0]}")
    flip_byte(to / NAMES[0] / "model.safetensors")
    assert "model.safetensors is missing, or does not match" in cli("verify", f"file://{to}/{NAMES[0]}", status=1)


def test_a_failed_upload_holds_its_checkpoint_from_every_command(merge, root, to, cli):
    to.write_text("a file is in the way")
    before = snapshot(root)
    with pytest.raises(RegraftError, match=r"3 failed(.|\n)*the upload of checkpoint-9"):
        merge("scheduled", publish={"to": to}, retention={})  # Which checks no destination first.
    assert "its graft is not published yet" in cli("clean", root)
    merge(retention={})
    assert before.items() <= snapshot(root).items()
    assert "from 2 checkpoints" in cli("clean", root, "--set", "retention.allow_unpublished=true")


def test_a_published_graft_is_never_replaced(merge, to):
    merge(publish={"to": to})
    before = snapshot(to)
    merge(publish={"to": to}, graft={"scale": 0.5})
    assert before.items() <= snapshot(to).items()
    assert verify_output(to / "checkpoint-9.2").options.scale == 0.5


@pytest.mark.parametrize("name", ["model.safetensors", "merge.log"])
def test_a_graft_that_rotted_on_the_disk_is_made_again_before_it_counts(merge, root, to, name):
    merge()
    flip_byte(root / "checkpoint-9/residued" / name)
    merge(publish={"to": to})
    assert content_key(verify_output(to / "checkpoint-9")) == content_key(verify_output(root / "checkpoint-9/residued"))


def test_a_graft_that_failed_the_gate_is_not_published(merge, root, to):
    merge()
    score(root, checkpoint_9=2.5, checkpoint_10=None, checkpoint_100=3)
    merge(publish={"to": to})
    assert sorted(path.name for path in to.glob("checkpoint-*")) == ["checkpoint-100", "checkpoint-9"]
    assert "| domain_loss | 2.500 (0.000 to 9.000) |" in (to / "checkpoint-9/README.md").read_text()


def test_a_destination_with_another_run_or_other_files_is_refused(merge, root, to, tmp_path):
    merge(publish={"to": to})
    other = shutil.copytree(root, tmp_path / "other", ignore=shutil.ignore_patterns(".regraft"))
    for url, cause in ((to, "holds another run"), (tmp_path / "base", "config.json"), (other / "x", "own folder")):
        with pytest.raises(RegraftError, match=cause):
            Sender(other, PublishSettings(to=url)).check(str(url))


def test_the_best_goes_to_the_top_of_a_private_repository_and_an_interrupted_upload_carries_on(merge, root, hub):
    merge()
    score(root, checkpoint_9=3, checkpoint_10=2, checkpoint_100=4)
    publish = {"to": REPOSITORY, "grafts": "best"}
    hub.refuses_weights = True
    with pytest.raises(RegraftError, match="the upload of checkpoint-10"):
        merge(publish=publish, evaluate={})
    assert "regraft.json" not in hub.files
    hub.refuses_weights = False
    merge(publish=publish, evaluate={})
    assert (hub.private, len(hub.uploads)) == (True, 1)
    graft = root / "checkpoint-10/residued"
    assert (snapshot(graft) | public_files(graft, read_manifest(graft))).items() <= hub.files.items()
    assert hub.commits[-2:] == [["regraft.json"], ["regraft-best.json"]]

    # As after a restore: the winner is on no disk here, and a worse graft must not take its place.
    shutil.rmtree(root / "checkpoint-10")
    merge(publish=publish, evaluate={})
    assert json.loads(hub.files["regraft-best.json"])["name"] == "checkpoint-10"
    assert "checkpoint-9/regraft.json" in hub.files


@pytest.mark.full
def test_a_rate_limit_is_waited_out_and_a_full_quota_is_not_tried_again(merging, hub, finished, family, states):
    hub.limited_commits, hub.quota = 2, 1.5 * (family.base / "model.safetensors").stat().st_size / 2
    output = merging("--cleanup", "--set=merge.retries=2", to=REPOSITORY).finish(1)
    assert output.count("rate limit is reached") == 1
    assert "the hub has no room for it (Private repository storage limit reached)" in output
    assert "is tried again" not in output
    assert hub.uploads.count("refused") == 2
    assert sum(name.endswith("/regraft.json") for name in hub.files) == 1
    assert list(states(finished).values()).count("final") <= 1


def test_a_bucket_is_sent_each_file_from_where_it_lies(tmp_path, monkeypatch):
    sent = []
    monkeypatch.setattr("huggingface_hub.HfApi.batch_bucket_files", lambda _, bucket, add: sent.append((bucket, add)))
    with reaching("hf://buckets/me/backups/run") as store:
        store.change({"resume/a": tmp_path / "a"})
    assert sent == [("me/backups", [(tmp_path / "a", "run/resume/a")])]


def test_a_new_bucket_is_private_and_a_public_one_is_refused(tmp_path, monkeypatch):
    private = {"me/open": False}

    def create(_, bucket, **options):
        private.setdefault(bucket, options["private"])

    monkeypatch.setattr("huggingface_hub.HfApi.create_bucket", create)
    monkeypatch.setattr("huggingface_hub.HfApi.bucket_info", lambda _, bucket: SimpleNamespace(private=private[bucket]))
    for url, must_be_private in (("me/new/run", True), ("me/backup", False), ("me/open/run", False)):
        with reaching(f"hf://buckets/{url}", must_be_private):
            pass
    assert private == {"me/open": False, "me/new": True, "me/backup": True}
    with pytest.raises(InputError, match="is public"):
        Sender(tmp_path, PublishSettings()).check("hf://buckets/me/open/run")


@pytest.mark.full
def test_a_public_repository_or_a_token_that_cannot_write_is_refused(merging, hub, start):
    hub.private = False
    assert "is public" in merging(to=REPOSITORY).finish(1)
    output = merging(to=REPOSITORY, private=False, env={"HF_TOKEN": READ_TOKEN}).finish(1)
    assert "403" in output
    assert READ_TOKEN not in output
    assert not hub.commits


@pytest.mark.full
def test_a_token_comes_from_a_secret_block_and_is_never_shown(merging, hub, start, server, monkeypatch):
    save = f"from prefect.blocks.system import Secret; Secret(value={TOKEN!r}).save('hub-token', overwrite=True)"
    start("python", "-c", save, env={"PREFECT_API_URL": server}).finish()
    monkeypatch.delenv("HF_TOKEN")
    output = merging(to=f"hf://{REPOSITORY}", secrets={"HF_TOKEN": "hub-token"}).finish()
    assert "it published 3" in output
    assert TOKEN not in output
    assert b"subfolder='checkpoint-" in hub.files["README.md"]
    verify = start("regraft", "verify", f"hf://{REPOSITORY}/checkpoint-9", env={"HF_TOKEN": TOKEN})
    assert "verified" in verify.finish()


def test_the_card_warns_of_invented_answers_and_compares_only_scores_that_were_measured_alike(merge, root):
    merge()
    columns = {
        name: Scores(metrics={"made_up": Measure(value=value, low=0, high=1)}, measured_with=key)
        for name, value, key in (("ours", 0.111, "new"), ("instruct", 0.222, "new"), ("base", 0.333, "old"))
    }
    card = model_card("run", read_manifest(root / "checkpoint-9/residued"), columns, None, "").decode()
    assert [value in card for value in ("0.111", "0.222", "0.333")] == [True, True, False]
    assert "invents answers" in card


def test_a_users_text_stays_text_in_the_card(merge, root):
    merge()
    manifest = read_manifest(root / "checkpoint-9/residued")
    manifest.report.warnings.append("<script>x</script> | [a](b)\n# c")
    _, metadata, body = model_card("*run*", manifest, {}, None, "").decode().split("---\n", 2)
    assert yaml.safe_load(metadata)["library_name"] == "transformers"
    assert not any(markup in body for markup in ("<script", "[a]", "\n# c", "*run*"))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("to=s3://key:hunter2/x@bucket/run", "credentials"),
        ("backup=az://box/run?sig=hunter2", "credentials"),
        ("backup=hf://me/model", "history"),
        ("to=https://example.org/x", "can be written"),
        ("grafts=best", "evaluate"),
        ("release=poweroff", "as a list"),
        ("release=[halt, --token, hunter2]", "in clear"),
        ("secrets={HF_TOKEN: hf_hunter2}", "never the secret itself"),
    ],
)
def test_a_wrong_setting_is_wrong_usage_and_echoes_no_secret(cli, config, setting, cause):
    output = cli("run", config(), "--set", f"publish.{setting}", "--dry-run", status=UsageError.exit_status)
    assert cause in output
    assert "hunter2" not in output
