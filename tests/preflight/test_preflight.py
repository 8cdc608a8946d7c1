import errno
import fcntl
import json
import shutil
import socket
from collections import namedtuple

import pytest

from regraft.core.hardware.memory import memory_limit
from tests.support.commands import REPOSITORY
from tests.support.models import add_checkpoint, build, edit_json, save, use_architecture


def test_all_findings_come_at_once(preflight, config, family, gpus, tmp_path):
    gpus({"total": 150}, {"total": 80, "free": 0.5})
    save(build(hidden_size=64), family.instruct)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        path = config(
            *("train.device=gpu", f"train.master_port={taken.getsockname()[1]}"),
            preflight={"min_vram_mib": 140_000, "min_ram_gb": 1e6, "min_free_disk_gb": 1e9},
        )
        with (tmp_path / "corpus.jsonl").open("a") as corpus:
            corpus.write('{"text": "cut off\n{"text": 5}\n')
        errors = preflight(path, status=1)["error"]
    for expected in (
        *("gpus: GPU 1 has", "gpu-memory: GPU 1", "ram:", "free-disk:", "is in use", "another model size"),
        *("corpus.jsonl, line 41: is not JSON", "corpus.jsonl, line 42: its `text` is not text"),
    ):
        assert expected in errors
    assert "GPU 0" not in errors
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_a_failed_preflight_launches_nothing(flow, config, tmp_path):
    path = config()
    (tmp_path / "corpus.jsonl").write_text('{"text": "w1"}\n{"body": "w2"}\n')
    assert "corpus.jsonl, line 2" in flow("run", path).finish(1)
    assert not (tmp_path / "out").exists()


def test_no_gpu_does_not_count_as_one(preflight, config, gpus):
    gpus()
    assert "needs 1 GPU, and has 0" in preflight(config("train.device=gpu"), status=1)["error"]


def test_a_misspelt_trainer_argument_is_wrong_usage(preflight, config):
    assert "Did you mean learning_rate?" in preflight(config("train.args.lerning_rate=1"), status=2)["error"]


@pytest.mark.parametrize(
    ("text", "blocked"),
    [
        ("# no lora here\nexploration: true\nnote: peft is not used\nflora_data: x", False),
        ("use_lora: false\nlora_r: 8", False),
        ("model:\n  lora_r: 8", True),
        ("finetuning_type: qlora", True),
        ("peftConfig: {r: 4}", True),
    ],
)
def test_the_method_guard_reads_keys_not_text(preflight, config, tmp_path, text, blocked):
    (tmp_path / "t.py").touch()
    (tmp_path / "t.yaml").write_text(text)
    report = preflight(config("train.script=t.py", "train.script_config=t.yaml"), status=int(blocked))
    assert ("trains an adapter" in report["error"]) == blocked


def test_it_says_which_checkpoint_it_resumes_and_warns_of_rope(preflight, config, family, tmp_path):
    add_checkpoint(tmp_path / "out", family, 10)
    (add_checkpoint(tmp_path / "out", family, 20) / "trainer_state.json").unlink()
    edit_json(family.instruct / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    report = preflight(config())
    assert "has 2 checkpoints; training resumes from checkpoint-10" in report["ok"]
    assert "rope_theta" in report["warning"]


def test_a_file_system_without_locks_is_found(preflight, config, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert "cannot lock there" in preflight(config(), status=1)["error"]


def test_200_gb_of_disk_is_too_little_for_the_h200_run(preflight, gpus, tmp_path, monkeypatch):
    gpus({"total": 150})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(200e9))
    flags = ["--set", f"output_dir={tmp_path}/out", "--set", f"model.base={tmp_path}/absent"]
    report = preflight(REPOSITORY / "configs/h200.yaml", *flags, status=1)
    assert report["predicted"]["checkpoint_bytes"] == pytest.approx(420e9, rel=0.01)
    assert "disk: the run is predicted to hold 1.7 TB (4 checkpoints" in report["error"]
    assert "Adafactor runs unfactored" in report["warning"]
    assert report["predicted"]["host_bytes"] == pytest.approx(35e9 * (12 + 4 + 8) * 7 / 6, rel=0.01), (
        "with a sixth more"
    )
    assert report["predicted"]["gpu_bytes"] == pytest.approx(2 * 70e9, rel=0.01), "ZeRO-2 clones its partition"


def test_every_expert_counts_and_retention_lowers_the_peak(preflight, config, family):
    model = build("mixtral", num_local_experts=8)
    use_architecture(family, model)
    kept, cleaned = (preflight(config("train.args.max_steps=20", *more)) for more in ((), ("retention={}",)))
    assert f"{model.num_parameters():,} parameters" in kept["ok"]
    one, record = kept["predicted"]["checkpoint_bytes"], cleaned["predicted"]["undo_bytes"]
    assert 0 == kept["predicted"]["undo_bytes"] < record
    copies = cleaned["predicted"]["undo_inputs_bytes"]
    assert copies == pytest.approx(2 * (family.base / "model.safetensors").stat().st_size, rel=0.01)
    freed = kept["predicted"]["peak_disk_bytes"] - cleaned["predicted"]["peak_disk_bytes"]
    assert freed == 8 * one - 9 * record - copies


def test_a_swapped_pair_is_refused(cli, config):
    assert "swapped" in cli("preflight", config("model={base: instruct, instruct: base}"), status=1)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "1000"}),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": str(2**63 - 4096), "memory/a/memory.limit_in_bytes": "1000"}),
    ],
)
def test_host_memory_is_the_containers(tmp_path, membership, limits):
    for name, text in {"self/cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path, tmp_path) == 1000


def test_the_users_deepspeed_config_is_read_as_meant_and_checked_by_deepspeed(preflight, cli, config, tmp_path):
    path = config("train.deepspeed_config=ds.json")
    zero = {"stage": 2.0, "reduce_bucket_size": "auto", "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero, "gradient_clipping": "1.0"}))
    preflight(path)
    assert '"gradient_clipping": 1.0' in cli("train", path, "--dry-run")
    zero |= {"offload_optimizer": {"device": "CPU"}, "overlap_com": True}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero, "gradient_clipping": "n/a"}))
    errors = preflight(path, status=2)["error"]
    for key in ("offload_optimizer.device", "overlap_com", "gradient_clipping"):
        assert key in errors
