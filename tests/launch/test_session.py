"""Supervision, with the user's own script as the trainer."""

import json
import shutil
import textwrap
import threading

import pytest

from regraft import RegraftError
from regraft.core.errors import BusyError, InputError, UnfinishedError
from regraft.run.locks import lock_in
from tests.support.models import add_checkpoint, snapshot

PREAMBLE = """
import json, os, shutil, signal, sys, time
from pathlib import Path
root = Path(os.environ["REGRAFT_OUTPUT_DIR"])
with open("calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
attempt = len(open("calls").readlines())
def save(step):
    shutil.copytree(f"saves/checkpoint-{step}", root / f"checkpoint-{step}")
"""


@pytest.fixture
def script(config, family, tmp_path):
    for step in (1, 2):
        add_checkpoint(tmp_path / "saves", family, step, max_steps=2)

    def write(body, *settings):
        (tmp_path / "train.py").write_text(PREAMBLE + textwrap.dedent(body))
        return config("train.script=train.py", 'train.script_args=[--resume, "{resume}"]', *settings)

    return write


@pytest.fixture
def calls(tmp_path):
    return lambda: [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


def test_a_retry_resumes_from_the_newest_resumable_checkpoint_and_a_finished_run_is_left(
    train, script, calls, tmp_path
):
    path = script("""
        if attempt == 1:
            save(1), save(2), os.remove(root / "checkpoint-2/optimizer.pt"), sys.exit(1)
        save(2)
    """)
    assert train(path) == "training finished, at checkpoint-2"
    train(path)
    assert calls() == [[], ["--resume", str(tmp_path / "out/checkpoint-1")]]
    assert len(list((tmp_path / "out/set-aside").glob("*/checkpoint-2"))) == 1


def test_the_users_arguments_reach_the_script_unchanged(train, script, calls):
    words = ["$(touch x); a b", "{not_ours}", "--x=é"]
    train(script("save(2)", f"train.script_args={json.dumps(words)}"))
    assert calls() == [words]


@pytest.mark.parametrize("launcher", [(), ("train.processes=2",)], ids=["python", "accelerate"])
def test_a_failure_has_the_workers_own_status_and_cause(train, script, launcher):
    with pytest.raises(RegraftError, match=r"exited with status 7: ValueError: bad shard .*training_\d+_\d+"):
        # In one write, as torch's ranks give a traceback. `print` makes two, and the ranks' lines could run together.
        train(
            script(
                "os.write(1, b'ValueError: bad shard' + os.linesep.encode()); sys.exit(7)", "train.retries=0", *launcher
            )
        )


def test_a_failure_after_the_last_save_is_still_a_failure(train, script, calls):
    with pytest.raises(InputError, match="status 3"):
        train(script("save(2), sys.exit(3)"))
    assert len(calls()) == 1


def test_retries_end(train, script, calls):
    with pytest.raises(RegraftError, match="SIGKILL"):
        train(script("os.kill(os.getpid(), 9)", "train.retries=2"))
    assert len(calls()) == 3


def test_exit_0_is_not_success_before_the_last_step_or_with_nothing_saved(train, script):
    with pytest.raises(InputError):
        train(script(""))
    with pytest.raises(UnfinishedError, match="checkpoint-1"):
        train(script("save(1)"))


def test_a_trainer_that_talks_but_makes_no_progress_is_ended_and_retried(train, script, calls):
    body = """
        print("step 1/2")
        while attempt == 1:
            print("waiting for the other ranks"), time.sleep(0.1)
        save(2)
    """
    assert "checkpoint-2" in train(script(body, "train.stall_seconds=1"))
    assert len(calls()) == 2


@pytest.mark.parametrize(
    "line",
    ["{'loss': nan}", "{'loss': '0', 'grad_norm': 'nan'}", "RuntimeError: found NaN in local grad norm for bucket #0"],
)
def test_a_nan_loss_stops_it_for_good(train, script, calls, line):
    with pytest.raises(InputError, match="NaN"):
        train(script(f"print({line!r}); time.sleep(600)"))
    assert len(calls()) == 1


def test_out_of_memory_is_retried_only_if_the_batch_can_shrink(train, script, calls):
    body = "sys.exit('torch.OutOfMemoryError: CUDA out of memory')"
    with pytest.raises(InputError, match=r"\{micro_batch\}"):
        train(script(body))
    sized = ('train.script_args=["{micro_batch}", "{accumulation}"]', "train.args.per_device_train_batch_size=4")
    with pytest.raises(InputError):
        train(script(body, *sized))
    assert calls()[1:] == [["4", "1"], ["2", "2"], ["1", "4"]]


def test_the_limit_on_hours_lets_it_save_and_is_unfinished(train, script):
    body = "signal.signal(signal.SIGTERM, lambda *_: (save(1), sys.exit())); time.sleep(600)"
    with pytest.raises(UnfinishedError, match=r"0\.0005.*checkpoint-1"):
        train(script(body, "train.max_hours=0.0005"))


def test_a_trainer_that_ignores_the_stop_is_ended_after_the_grace(train, script):
    stop = threading.Event()
    body = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('step 1/2'); time.sleep(600)"
    with pytest.raises(UnfinishedError):
        train(script(body, "train.stop_grace=0.3"), stop, on_progress=lambda *_: stop.set())


@pytest.mark.parametrize("obstacle", ["another model", "nothing resumable"])
def test_a_root_that_would_lose_its_run_is_refused_unless_restart_moves_it_aside(train, script, tmp_path, obstacle):
    train(script("save(2)"))
    if obstacle == "nothing resumable":
        (tmp_path / "out/checkpoint-2/optimizer.pt").unlink()
    else:
        shutil.copytree(tmp_path / "instruct", tmp_path / "other")
    path = script("save(2)", "train.args.seed=1", *["model.base=other"] * (obstacle == "another model"))
    before = snapshot(tmp_path / "out/checkpoint-2")
    with pytest.raises(InputError, match="--restart"):
        train(path)
    train(path, restart=True)
    assert snapshot(next((tmp_path / "out/set-aside").glob("*/checkpoint-2"))) == before


def test_a_root_has_one_trainer(train, script, tmp_path):
    (tmp_path / "out").mkdir()
    with lock_in(tmp_path / "out", "trainer-0", "root"), pytest.raises(BusyError):
        train(script("save(2)"))


def test_with_stop_on_nan_off_a_script_trains_on(train, script):
    assert "checkpoint-2" in train(
        script("print({'loss': float('nan')}); time.sleep(0.5); save(2)", "train.stop_on_nan=false")
    )


def test_a_run_is_still_finished_when_two_of_its_arguments_change_places(train, script, calls):
    path = script("save(2)", "train.args={seed: 1, warmup_steps: 2}")
    train(path)
    before = path.read_text()
    path.write_text(
        before.replace("seed: 1", "SWAP").replace("warmup_steps: 2", "seed: 1").replace("SWAP", "warmup_steps: 2")
    )
    assert path.read_text() != before
    train(path)
    assert len(calls()) == 1


def test_the_grace_lasts_while_a_save_grows_but_not_from_one_save_to_the_next(train, script, tmp_path):
    stop = threading.Event()
    body = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN); print("step 1/2"); save(1)
        with open(root / "checkpoint-1/slow", "ab", buffering=0) as file:
            for _ in range(100):
                file.write(b"."), time.sleep(0.05)
        for step in range(3, 6000):
            (root / f"plots-{step}").mkdir(), time.sleep(0.1)
    """
    with pytest.raises(UnfinishedError, match="checkpoint-1"):
        train(script(body, "train.stop_grace=1.5"), stop, on_progress=lambda *_: stop.set())
    assert (tmp_path / "out/checkpoint-1/slow").stat().st_size == 100


def test_every_attempt_is_one_wandb_run_until_a_restart(train, script, tmp_path):
    body = """
        print(os.environ["WANDB_RUN_ID"], os.environ["WANDB_RESUME"], file=open("runs", "a"), flush=True)
        save(2) if attempt > 1 else (save(1), sys.exit(1))
    """
    path = script(body, "train.args.report_to=wandb")
    train(path)
    train(path, restart=True)
    first, resumed, restarted = (tmp_path / "runs").read_text().splitlines()
    assert first == resumed != restarted
    assert first.endswith(" allow")
    assert len(json.loads(next(tmp_path.glob("out/set-aside/*/regraft-attempts.json")).read_text())["attempts"]) == 2


def test_a_script_that_trains_saved_steps_again_is_ended_before_it_saves(train, script, calls, family, tmp_path):
    before = snapshot(add_checkpoint(tmp_path / "out", family, 5, max_steps=9))
    body = """
        for step in (1, 2):
            print(f"step {step}/9 loss 2.5")
        time.sleep(60), shutil.rmtree(root / "checkpoint-5")
    """
    with pytest.raises(InputError, match="checkpoint-5"):
        train(script(body))
    assert (len(calls()), snapshot(tmp_path / "out/checkpoint-5")) == (1, before)


def test_a_retry_is_refused_to_a_script_with_no_way_to_resume(train, script, config, tmp_path):
    (tmp_path / "train.py").write_text(
        "import shutil\nshutil.copytree('saves/checkpoint-1', 'out/checkpoint-1', dirs_exist_ok=True)\nexit(1)"
    )
    with pytest.raises(InputError, match="REGRAFT_RESUME"):
        train(config("train.script=train.py"))
    assert len(list((tmp_path / "out/logs").iterdir())) == 1
