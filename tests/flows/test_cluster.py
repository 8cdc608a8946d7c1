import os
import re
import shutil
import signal
import tempfile
from contextlib import suppress

import psutil
import pytest

from regraft import graft_checkpoint
from regraft.core.process.ports import free_port
from tests.support.models import add_checkpoint, build, snapshot, use_architecture

pytestmark = pytest.mark.full


@pytest.fixture
def cluster(start, monkeypatch):
    """A head and one more node, each with its own raylet. Returns the address, and the two."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())
    port, folder = free_port(), tempfile.mkdtemp(prefix="ray")  # Short, since it holds sockets.
    common = ["--block", "--num-cpus=1", "--object-store-memory=100000000", "--node-ip-address=127.0.0.1"]
    common += ["--disable-usage-stats", "--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    head = start(
        "ray", "start", "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}", *common
    )
    head.wait_for("block forever")
    # As another machine, it cannot reach a Prefect server on our loopback.
    cut_off = dict.fromkeys(("http_proxy", "HTTP_PROXY"), f"http://127.0.0.1:{free_port()}")
    cut_off |= {"no_proxy": "", "NO_PROXY": ""}
    other = start("ray", "start", f"--address=127.0.0.1:{port}", *common, env=cut_off)
    other.wait_for("block forever")
    yield f"127.0.0.1:{port}", head, other
    for node in (other, head):
        node.kill_all()
    shutil.rmtree(folder, ignore_errors=True)


def freeze_in_mid_graft(node):
    """Whether a graft of this node's has been caught with its weights half written."""
    for process in node.processes("regraft.core.process.pool"):
        with suppress(psutil.Error):
            process.suspend()
            if any(".regraft-new/model.safetensors" in file.path for file in process.open_files()):
                return True
            process.resume()
    return False


def without_manifest(folder):
    return {name: content for name, content in snapshot(folder).items() if name != "regraft.json"}


@pytest.mark.parametrize("kill", [False, True], ids=["a blend", "a node is killed"])
def test_two_nodes_give_one_machines_bytes(flow, cluster, family, tmp_path, kill):
    address, _, other = cluster
    use_architecture(family, build(hidden_size=1024, intermediate_size=8192))
    folders = [add_checkpoint(tmp_path / "run", family, step) for step in range(1, 7 if kill else 4)]
    settings = [f"--set=graft.cluster={address}", "--set=merge.retry_cooldown_seconds=1"]
    blend = {} if kill else {"domain_scale": 0.7, "plus": [{"residual": family.residual, "scale": 0.25}]}
    settings += ["--domain-scale=0.7", f"--plus-residual={family.residual}=0.25"] if blend else []
    command = flow("merge", tmp_path / "run", "--base", family.base, "--instruct", family.instruct, *settings)
    if kill:
        command.wait_until(lambda: freeze_in_mid_graft(other), interval=0)
        other.kill_all()
    output = command.finish()
    assert "grafting on 2 nodes" in output
    assert kill or len(set(re.findall(r"on node (\w{8})", output))) == 2
    for folder in folders:
        graft_checkpoint(folder, tmp_path / "alone", **family.pair, **blend)
        assert without_manifest(folder / "residued") == without_manifest(tmp_path / "alone")
        assert not list(folder.glob(".residued*"))


def test_a_lost_cluster_fails_the_grafts_and_leaves_the_trainer_alone(flow, cluster, config, tmp_path):
    address, head, other = cluster
    path = config(
        f"graft.cluster={address}", "merge.retries=0", "train.args.max_steps=1000000", "train.args.save_steps=50"
    )
    command = flow("run", path)
    command.wait_for("grafting on 2 nodes")
    for node in (other, head):
        node.kill_all()
    command.wait_for("no Ray cluster answers")
    saves = command.output.count("saved checkpoint-")
    command.wait_for("saved checkpoint-", saves + 1)
    os.kill(command.process.pid, signal.SIGTERM)
    command.finish(3)
