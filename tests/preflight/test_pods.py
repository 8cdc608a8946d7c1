"""What a rented machine has that a laptop has not. NVML, CUDA's torch and the mount table are stand-ins."""

import json
import shutil
import venv
from types import SimpleNamespace

import psutil
import pytest
import torch

from regraft.core.hardware.cpu import usable_cores
from regraft.core.hardware.gpus import list_gpus
from regraft.tasks.preflight import disk
from tests.support.models import build, use_architecture

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
TORCH = """
from types import SimpleNamespace as Some
version, cuda = Some(cuda={cuda!r}), Some(device_count=lambda: 0 if {error!r} else 1)
def ones(*_, device):
    if {error!r}:
        raise RuntimeError({error!r})
    return Some(add=lambda _: Some(item=lambda: 2))
"""


@pytest.fixture
def image(config, gpus, tmp_path):
    """Writes the config of a script that trains on one GPU, in an environment that has only such a torch."""
    gpus({"total": 80})
    venv.create(tmp_path / "image", symlinks=True)
    packages = next((tmp_path / "image").glob("lib/*/site-packages"))
    (tmp_path / "t.py").touch()
    (packages / "deepspeed.py").touch()

    def write(*settings, version="2.13.0", cuda="12.4", error=""):
        (packages / "torch.py").write_text(TORCH.format(cuda=cuda, error=error))
        (about := packages / f"torch-{version}.dist-info").mkdir(exist_ok=True)
        (about / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
        return config("train.device=gpu", "train.venv=image", "train.script=t.py", *settings)

    return write


def test_the_trainers_own_torch_must_compute_and_both_versions_are_named(preflight, image):
    assert "runs CUDA up to 12.4; each GPU computes" in preflight(image())["ok"]
    said = preflight(image(cuda="13.0", error=OLD_DRIVER), status=1)["error"]
    assert "torch 2.13.0 is built for CUDA 13.0, and driver 550.127.05 runs CUDA up to 12.4" in said
    assert OLD_DRIVER in said
    assert "built for CPUs only" in preflight(image(cuda=None, error="not compiled"), status=1)["error"]


@pytest.mark.parametrize("version", ["2.11.0", "2.13.0"])
def test_pinned_memory_is_not_rounded_up_or_else_is_predicted_so(preflight, cli, image, tmp_path, monkeypatch, version):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512")
    monkeypatch.setattr("regraft.train.launch.session.usable_cores", lambda: 24)
    monkeypatch.delenv("OMP_NUM_THREADS")
    is_new, offload = version == "2.13.0", ("train.strategy=zero2", "train.offload=true", "train.launcher=accelerate")
    plan = cli("train", image(*offload, version=version), "--dry-run")
    assert ("max_split_size_mb:512,pinned_max_round_threshold_mb:128" in plan) == is_new
    assert f'"pin_memory": {json.dumps(is_new)}' in plan
    assert "OMP_NUM_THREADS=24" in plan

    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    settings = ("model.base=absent", "preflight.parameters=35e9", "train.args.gradient_accumulation_steps=8")
    path = image("train.deepspeed_config=ds.json", "train.args.optim=adafactor", *settings, version=version)
    without_margin = preflight(path, status=1)["predicted"]["host_bytes"] * 6 / 7
    assert without_margin == pytest.approx(840e9 if is_new else 1245e9, rel=0.01)


def test_torch_knows_the_setting_from_the_release_that_we_take_it_to(start):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "pinned_max_round_threshold_mb:128"}
    code = "import os, torch; torch._C._accelerator_setAllocatorSettings(os.environ['PYTORCH_CUDA_ALLOC_CONF'])"
    said = start("python", "-c", code, env=env).finish(None)
    assert (said == "") == (torch.__version__ >= "2.13"), said


def test_offload_without_a_compiler_takes_torchs_optimizer_or_is_refused(preflight, cli, image, tmp_path, monkeypatch):
    ours = image("train.strategy=zero2", "train.offload=true")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert '"zero_force_ds_cpu_optimizer": false' in cli("train", ours, "--dry-run")
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    assert "install g++" in preflight(image("train.deepspeed_config=ds.json"), status=1)["error"]


@pytest.mark.parametrize(
    "files", [{"cpu.max": "50000 100000"}, {"cpu/cpu.cfs_quota_us": "9", "cpu/cpu.cfs_period_us": "10"}]
)
def test_cores_are_the_containers(tmp_path, monkeypatch, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128))
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000")
    assert usable_cores(tmp_path) == 128
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 1


def test_memory_in_use_is_busy_and_a_screen_or_an_idle_slice_is_not(gpus):
    slices = [{"total": 20}, {"total": 20, "free": 3}]
    gpus({"total": 150, "free": 40}, {"total": 24, "screen": 3}, {"total": 80}, {"slices": slices}, {})
    assert [each.is_busy for each in list_gpus()] == [True, False, False, False, True, False]


def test_a_gpu_is_busy_if_nvml_gives_neither_its_processes_nor_its_memory(gpus):
    gpus({"busy": "unknown"}, {"busy": "unknown", "total": 80})
    assert [each.is_busy for each in list_gpus()] == [True, False]


@pytest.mark.parametrize("visible", [None, "0", "MIG-00ddeeff", "MIG-GPU-00aabbcc/1/0"])
def test_a_mig_slice_trains_alone_and_not_by_deepspeeds_launcher(cli, config, gpus, monkeypatch, visible):
    gpus({"slices": [{"total": 20}, {"total": 20}]})
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    plan = cli("train", config("train.device=auto", "train.strategy=zero2", "train.launcher=deepspeed"), "--dry-run")
    assert "zero2 in 1 process on GPU MIG-" in plan
    assert "started by accelerate" in plan


def test_experts_without_zero_get_tf32_and_advice(preflight, cli, config, family, gpus):
    gpus({"total": 80})
    assert "tf32" not in cli("train", config("train.device=gpu"), "--dry-run")
    use_architecture(family, build("mixtral", num_local_experts=4))
    assert '"tf32": true' in cli("train", config("train.device=gpu"), "--dry-run")
    assert "zero2 or zero3" in preflight(config("train.device=gpu"), status=1)["warning"]
    assert "tf32" not in cli("train", config("train.device=gpu", "train.strategy=zero2"), "--dry-run")


def test_a_volume_that_hides_its_quota_has_unknown_space(preflight, config, merge, tmp_path, monkeypatch, caplog):
    mounts = [*psutil.disk_partitions(all=True)]
    mounts.append(SimpleNamespace(device="mfs#euro-2.runpod.net:9421", mountpoint=str(tmp_path), fstype="fuse"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500e12))
    report = preflight(config("preflight.min_free_disk_gb=1"))
    assert "has room for" not in report["ok"]
    assert all(each in report["warning"] for each in ("is unknown", "retention.disk_budget", "cannot be checked"))
    assert "also turns clean-up on" in report["warning"]
    assert "is unknown" not in preflight(config("retention.disk_budget=1GB"))["warning"]
    assert "disk_budget is 10.0 kB" in preflight(config("retention.disk_budget=10kB"), status=1)["error"]
    merge()
    assert "the free space is unknown" in caplog.text


def test_the_upload_is_predicted_and_held_against_a_free_account(preflight, config, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.stages.destinations.owner.Sender.check", lambda *_: None)
    settings = ("publish.to=hf://me/model", "train.args.max_steps=14")
    predicted = preflight(config(*settings))["predicted"]
    assert predicted["upload_bytes"] == 7 * predicted["graft_bytes"]
    monkeypatch.setattr(disk, "_FREE_HUB_ACCOUNT", 6.2 * predicted["graft_bytes"])
    assert "a free account holds" in preflight(config(*settings))["warning"]
    assert "a free account" not in preflight(config(*settings, "publish.grafts=best", "evaluate={}"))["warning"]


def test_wandb_needs_a_key_or_to_be_offline(preflight, config, tmp_path, monkeypatch):
    (tmp_path / "t.py").touch()
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    path = config("train.script=t.py", "train.args.report_to=[wandb]")
    assert "has no key here" in preflight(path, status=1)["error"]
    (tmp_path / "netrc").write_text("machine api.wandb.ai\n  login user\n  password 0123\n")
    preflight(path)


@pytest.mark.parametrize(("rate", "said"), [("2e5", "did you mean 2e-5?"), (0.5, "most runs take"), ("2e-5", "")])
def test_a_learning_rate_that_ruins_a_model_is_warned_of(preflight, config, rate, said):
    warnings = preflight(config(f"train.args.learning_rate={rate}"))["warning"]
    assert said in warnings
    assert ("learning rate" in warnings) == bool(said)


@pytest.mark.full
def test_the_makefiles_environment_keeps_an_installed_torch(start, tmp_path, request):
    script = request.config.rootpath / "scripts/make_environment.py"
    said = start("python", script, "--keep-torch", tmp_path / "new").finish()
    assert "keeping the torch in" in said
    assert (
        start(tmp_path / "new/bin/python", "-c", "import torch; print(torch.__file__)").finish().strip()
        == torch.__file__
    )
    assert (tmp_path / "new/bin/torchrun").read_text().startswith(f"#!{tmp_path}/new/bin/python")
