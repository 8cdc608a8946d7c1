import shutil
import signal
import uuid

import pytest

from regraft import verify_output
from regraft.run.scores import content_key
from tests.support.commands import sabotage
from tests.support.models import assert_same, build, snapshot, use_architecture, weights
from tests.support.s3 import KEY, SECRET, Relay, serving_s3

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("s3")]


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with serving_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    with Relay(s3_server[0]) as relay:
        relay.client, relay.url = s3_server[1], f"s3://bucket/{uuid.uuid4().hex}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_address[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield relay
        relay.shutdown()


def test_an_upload_that_is_killed_carries_on_without_sending_finished_files_again(
    merging, s3, finished, tmp_path, start
):
    s3.stall_at = "checkpoint-9/tokenizer_config.json"
    command = merging(to=s3.url)
    command.wait_until(s3.stalled.is_set)
    command.kill_all()
    arrived = {path.partition("/")[2] for path in s3.client.find(f"{s3.url}/checkpoint-9")}
    assert any(path.endswith("model.safetensors") for path in arrived)
    assert "finish its upload" in start("regraft", "verify", f"{s3.url}/checkpoint-9").finish(1)

    s3.stall_at, s3.puts = None, []
    merging(to=s3.url).finish()
    assert not arrived & set(s3.puts)
    assert [path for path in s3.puts if "checkpoint-9/" in path][-1].endswith("regraft.json")
    assert "verified" in start("regraft", "verify", f"{s3.url}/checkpoint-9").finish()
    s3.client.get(f"{s3.url}/checkpoint-9", str(tmp_path / "fetched"), recursive=True)
    fetched, local = map(verify_output, (tmp_path / "fetched", finished / "checkpoint-9/residued"))
    assert content_key(fetched) == content_key(local)


def test_a_lost_pod_is_replaced_and_the_new_one_is_deleted_at_the_end(
    flow, train, config, family, s3, runpodctl, tmp_path
):
    use_architecture(family, build(hidden_size=1024, intermediate_size=1536))  # Its optimizer goes up in parts.
    steps, root = ("train.args.max_steps=8", "train.args.save_steps=4"), tmp_path / "out"
    train(config(*steps, "output_dir=calm"))
    path = config(*steps, retention={}, publish={"to": s3.url, "backup": f"{s3.url}/backup", "release": "delete"})
    command = flow("run", path, env=sabotage(tmp_path, hang_in_step=6))
    command.wait_for("checkpoint-4 is backed up")
    command.kill_all()
    shutil.rmtree(root)
    assert any("partNumber=2" in each for each in s3.puts)

    output = flow("run", path, env={"RUNPODCTL_NEW": "stops"}).finish(-signal.SIGKILL, linger=20)
    assert "resuming from checkpoint-4" in output
    assert SECRET not in output
    assert_same(weights(root / "checkpoint-8"), weights(tmp_path / "calm/checkpoint-8"))
    assert runpodctl() == ["pod delete pod123"]
    assert set(snapshot(root).values()) <= set(s3.client.cat(s3.url, recursive=True, on_error="omit").values())
    assert all("/resume/checkpoint-8." in path for path in s3.client.find(f"{s3.url}/backup/resume"))


def test_wrong_credentials_or_a_missing_bucket_show_in_preflight(start, config, s3):
    wrong = {"AWS_SECRET_ACCESS_KEY": "not-the-right-secret"}
    assert "the credentials" in start("regraft", "preflight", config(publish={"to": s3.url}), env=wrong).finish(1)
    assert "error   publish: s3://mistyped/run" in start(
        "regraft", "preflight", config(publish={"to": "s3://mistyped/run"})
    ).finish(1)
    assert not s3.client.exists("mistyped")
