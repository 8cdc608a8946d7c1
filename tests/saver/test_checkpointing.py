import argparse
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from regraft import Checkpointing, RegraftError, graft_checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints, resume_point
from regraft.train.checkpointing import loop
from tests.support.commands import REPOSITORY, Started, two_ranks, wait_until
from tests.support.models import assert_same, build, flip_byte, load_whole, weights

LOOP = REPOSITORY / "tests/support/loop.py"


def tied(value=0.0):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    torch.nn.init.constant_(model[0].weight, value)
    return model


def value_of(saver):
    return saver.model[1].weight[0, 0].item()


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name != ".regraft")


def save_steps(folder, losses, **options):
    """The weights of each step are its number."""
    saver = Checkpointing(tied(), folder, **options)
    for step, loss in enumerate(losses, 1):
        torch.nn.init.constant_(saver.model[0].weight, step)
        saver.save_checkpoint(0, step, val_loss=loss)
    saver.wait()


def test_folders_state_and_log_are_as_users_know_them_and_weights_are_written_once(tmp_path):
    saver = Checkpointing(tied(), tmp_path)
    saver.save_checkpoint(3, 10, train_loss=torch.tensor(2.5), tokens_trained=1_500_000)
    saver.save_checkpoint(3, val_loss=1.23451)
    first, end = "epoch_003_step_000000010_tokens_1.5M_val=inf", "epoch_003_step_000000000_tokens_1.5M_val=1.2345"
    one_save = [f"best_{end}", "epoch_003_tokens_1.5M_val=1.2345", f"recent_{end}"]
    assert names(tmp_path) == [*one_save, f"recent_{first}"]
    assert len({(tmp_path / name / "model.safetensors").stat().st_ino for name in one_save}) == 1
    assert [(tmp_path / name / "optimizer.pt").exists() for name in one_save] == [False, False, True]
    assert torch.load(tmp_path / one_save[2] / "optimizer.pt").keys() == {"optimizer", "scheduler", "scaler"}
    state = {"epoch": 3, "step": 0, "train_loss": 2.5, "val_loss": 1.23451, "tokens_trained": 1_500_000}
    assert json.loads((tmp_path / one_save[1] / "trainer_state.json").read_text()) == state | {
        "train_acc": None,
        "val_acc": None,
    }
    header, row, *rest = (tmp_path / "_checkpoint_log.tsv").read_text().splitlines()
    assert header.split("\t")[:4] == ["Time", "Checkpoint_Type", "Epoch", "Step"]
    assert re.fullmatch(
        rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d\trecent\t003\t000000010\t2.5\t\t\t\t1500000\trecent_{first}", row
    )
    assert len(rest) == 3

    restarted = Checkpointing(tied(), tmp_path)
    assert restarted.best_val_loss == 1.23451
    assert restarted.load_model_states() == restarted.load_training_states() == str(tmp_path / one_save[2])
    assert (restarted.epoch, restarted.train_loss) == (3, 2.5)
    assert restarted.load_model_states("epoch_003") == str(tmp_path / one_save[1])


def test_a_name_that_fits_no_checkpoint_raises_except_on_a_first_run(tmp_path):
    saver = Checkpointing(tied(), tmp_path)
    assert [saver.load_model_states(kind) for kind in ("recent", "best", "epoch_003")] == [None] * 3
    with pytest.raises(RegraftError):
        saver.load_model_states("latest")
    saver.save_checkpoint(3)
    for wanted in ("latest", "epoch_3", "epoch_004", names(tmp_path)[0][:-1]):
        for load in (saver.load_model_states, saver.load_training_states):
            with pytest.raises(RegraftError, match=names(tmp_path)[0]):
                load(wanted)
    assert saver.load_model_states("best") is None


def test_an_equal_name_overwrites_nothing(tmp_path):
    for value in (1, 2):
        Checkpointing(tied(value), tmp_path).save_checkpoint(0, 1)
    saver = Checkpointing(tied(), tmp_path)
    for wanted, value in (("recent", 2), (names(tmp_path)[0], 1)):
        saver.load_model_states(wanted)
        assert value_of(saver) == value


def test_the_old_classs_folders_load_in_the_order_of_its_log(tmp_path):
    old = ["recent_epoch_001_step_000000090_tokens_1,2 k_val=inf", "recent_epoch_000_step_000000050_tokens_9_val=inf"]
    for value, name in enumerate(old):
        (tmp_path / name).mkdir()
        save_file(
            {key: each.clone() for key, each in tied(value).state_dict().items()}, tmp_path / name / "model.safetensors"
        )
        torch.save(dict.fromkeys(("optimizer", "scheduler", "scaler")), tmp_path / name / "optimizer.pt")
        (tmp_path / name / "trainer_state.json").write_text('{"epoch": 0, "step": 50, "val_loss": Infinity}')
    (tmp_path / "_checkpoint_log.tsv").write_text("".join(f"time\trecent\t{name}\r\n" for name in old))
    (tmp_path / "recent_epoch_002_step_000000001_tokens_9_val=inf").mkdir()  # A crash in mid-save.
    saver = Checkpointing(tied(7), tmp_path)
    assert saver.load_model_states() == saver.load_training_states() == str(tmp_path / old[1])
    assert (value_of(saver), saver.step) == (1, 50)
    saver.save_checkpoint(0, 51)
    assert "step_000000051" in saver.load_model_states()


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.pt"])
def test_a_damaged_newest_is_reported_and_the_one_before_is_used_but_never_nothing(tmp_path, caplog, file):
    save_steps(tmp_path, [None, None])
    older, newer = names(tmp_path)
    flip_byte(tmp_path / newer / file, 150)
    saver = Checkpointing(tied(), tmp_path)
    saver.load_model_states()
    saver.load_training_states()
    assert (value_of(saver), saver.step) == (1, 1)
    assert newer in caplog.text
    (tmp_path / older / file).unlink()
    with pytest.raises(RegraftError, match=newer):
        Checkpointing(tied(), tmp_path).load_model_states()


def test_nothing_is_deleted_unless_asked_and_then_by_the_projects_policies(tmp_path):
    save_steps(tmp_path / "all", [3, 1, 2, 2, 2])
    assert len(names(tmp_path / "all")) == 7
    Checkpointing(tied(), tmp_path / "some").save_checkpoint(0)
    save_steps(tmp_path / "some", [3, 1, 2, 2, 2], retention={"checkpoints": {"latest": 2}})
    kept = [re.sub(r"_epoch_000_step_0*|_tokens.*", "", name) for name in names(tmp_path / "some")]
    assert kept == ["best2", "epoch_000", "recent4", "recent5"]
    saver = Checkpointing(tied(), tmp_path / "some")
    saver.load_model_states("best")
    assert value_of(saver) == 2


def test_a_diverged_save_neither_succeeds_the_last_good_one_nor_is_resumed(tmp_path):
    saver = Checkpointing(tied(1), tmp_path, retention={})
    saver.save_checkpoint(0, 1)
    torch.nn.init.constant_(saver.model[0].weight, torch.nan)
    saver.save_checkpoint(0, 2)
    assert "step_000000001" in saver.load_model_states()
    assert value_of(saver) == 1


def test_retention_says_once_that_a_graft_makes_it_keep_the_others(family, tmp_path, caplog):
    saver = Checkpointing(load_whole(family.checkpoint), tmp_path / "run", retention={"checkpoints": {"latest": 2}})
    saver.save_checkpoint(0, 1)
    first = tmp_path / "run" / names(tmp_path / "run")[0]
    graft_checkpoint(first, first / "residued", **family.pair)
    for step in (2, 3, 4):
        saver.save_checkpoint(0, step)
    assert len(list(tmp_path.glob("run/*/optimizer.pt"))) == 4  # The first is the last good one.
    assert caplog.text.count(f"since {first.name} has a graft. Run `regraft merge`") == 1


def test_beside_a_watch_nothing_goes_ungrafted(merge, family, tmp_path):
    root, may_graft = tmp_path / "loop", threading.Event()
    saver = Checkpointing(load_whole(family.checkpoint), root, retention={})
    settings = {"root": root, "poll_seconds": 0.05, "idle_limit_seconds": 2, "before_graft": lambda _: may_graft.wait()}
    with ThreadPoolExecutor() as pool:
        watch = pool.submit(merge, "watch", **settings)
        wait_until(lambda: any(root.glob(".regraft/locks/watch-*")))
        for step in (1, 2, 3):
            saver.save_checkpoint(0, step)
        may_graft.set()
        assert len(watch.result()) == 3


def test_a_background_save_returns_early_keeps_that_moments_weights_and_reports_its_failure(tmp_path, monkeypatch):
    go, write = threading.Event(), loop.write_save
    monkeypatch.setattr(loop, "write_save", lambda *arguments: go.wait() and write(*arguments))
    saver = Checkpointing(tied(1), tmp_path / "run", background=True)
    saver.save_checkpoint(0, 1)
    assert names(tmp_path / "run") == []
    torch.nn.init.constant_(saver.model[0].weight, 2)
    go.set()
    saver.load_model_states()
    assert value_of(saver) == 1
    shutil.rmtree(tmp_path / "run/.regraft")
    (tmp_path / "run/.regraft").touch()
    saver.save_checkpoint(0, 2, val_loss=1.0)
    with pytest.raises(RegraftError, match=r"\.regraft"):
        saver.wait()
    assert saver.best_val_loss == float("inf")


def test_a_last_background_save_that_fails_fails_the_process_and_prefect_is_not_imported(start, tmp_path):
    (tmp_path / ".regraft").touch()
    code = (
        "import sys, torch, regraft\n"
        "regraft.Checkpointing(torch.nn.Linear(1, 1), sys.argv[1], background=True).save_checkpoint(0)\n"
        "print('prefect' in sys.modules)"
    )
    assert start("python", "-c", code, tmp_path).finish(1).startswith("False\nerror: the last checkpoint was not saved")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("settings", [{"tie_word_embeddings": True}, {"model_type": "mixtral", "num_local_experts": 3}])
def test_a_transformers_model_comes_back_whole_also_through_a_wrapper(tmp_path, settings, background):
    model, other = build(**settings), build(seed=1, **settings)
    saver = Checkpointing(torch.compile(model), tmp_path, background=background)
    saver.save_checkpoint(0, 1)
    saver.wait()
    folder = Checkpointing(other, tmp_path).load_model_states()
    assert_same(other.state_dict(), model.state_dict())
    assert_same(load_whole(folder).state_dict(), model.state_dict())
    for change in ({"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}):
        with pytest.raises(RegraftError, match="does not fit the model"):
            Checkpointing(build(**settings | change), tmp_path).load_model_states()


@pytest.mark.parametrize("key", [None, "model", "state_dict", "model_state_dict", "state"])
def test_weights_alone_load_from_any_nesting_and_prefix_and_never_from_the_optimizer(tmp_path, key):
    state = {f"_orig_mod.model_state.module.{name}": tensor for name, tensor in tied(4).state_dict().items()}
    torch.save({key: state, "epoch": 1} if key else state, tmp_path / "weights.pt")
    torch.save({"state": {"x": torch.ones(1)}}, tmp_path / "optimizer.pt")
    saver = Checkpointing(tied(), tmp_path / "run")
    result = saver.load_only_model_weights(tmp_path, strict=True, save_filtered_to=tmp_path / "run/kept.safetensors")
    assert (result["matched"], result["total_target"], value_of(saver)) == (3, 3, 4)
    assert len(load_file(tmp_path / "run/kept.safetensors")) == 3


def test_a_partial_fit_is_said_strict_is_honoured_and_no_fit_is_an_error(tmp_path, caplog):
    saver, path = Checkpointing(tied(), tmp_path), tmp_path / "weights.pt"
    torch.save({"0.weight": torch.ones(5, 3), "1.bias": torch.ones(9)}, path)
    with pytest.raises(RegraftError, match=r"another shape: 1\.bias"):
        saver.load_only_model_weights(path, strict=True)
    assert value_of(saver) == 0
    assert saver.load_only_model_weights(path)["size_mismatch"] == ["1.bias"]
    assert "2 of 3" in caplog.text
    torch.save({"other": torch.ones(1)}, path)
    with pytest.raises(RegraftError, match="other"):
        saver.load_only_model_weights(path)
    result = saver.load_only_model_weights(path, allow_continue_on_failure=True)
    assert (result["matched"], str(path) in result["error"]) == (0, True)


def test_unsafe_unpickling_is_off_unless_asked_for(tmp_path):
    torch.save({"model": tied(4).state_dict(), "args": argparse.Namespace()}, tmp_path / "weights.pt")
    saver = Checkpointing(tied(), tmp_path)
    with pytest.raises(RegraftError, match=r"weights\.pt.*argparse\.Namespace"):
        saver.load_only_model_weights(tmp_path / "weights.pt")
    saver.load_only_model_weights(tmp_path / "weights.pt", allow_unsafe_fallback=True)
    assert value_of(saver) == 4


def test_its_folders_are_merged_and_cleaned_up_and_the_best_stays(merge, root, family, states):
    shutil.rmtree(root)
    saver = Checkpointing(load_whole(family.checkpoint), root)
    for step, loss in ((1, 1.0), (None, 2.0), (2, 2.0)):
        saver.save_checkpoint(0, step, val_loss=loss)
    merge(retention={})
    assert [(name.split("_")[0], state) for name, state in states(root).items()] == [
        *[("recent", "final"), ("best", "grafted"), ("recent", "final"), ("epoch", "final"), ("recent", "grafted")]
    ]
    assert str(resume_point(find_checkpoints(root)).path) == saver.load_model_states()


@pytest.mark.full
def test_two_processes_killed_in_a_save_resume_to_the_same_weights(tmp_path):
    two_ranks(LOOP, tmp_path / "calm").finish()
    two_ranks(LOOP, tmp_path / "killed", "kill").finish(1)
    assert list((tmp_path / "killed").glob(".recent*"))
    two_ranks(LOOP, tmp_path / "killed").finish()
    assert names(tmp_path / "killed") == names(tmp_path / "calm")
    assert_same(*(weights(tmp_path / run / names(tmp_path / run)[-1]) for run in ("killed", "calm")))


def test_a_failure_on_rank_0_raises_on_every_rank(tmp_path):
    output = two_ranks(LOOP, tmp_path, "fail").finish()
    assert re.search("rank 0 raised: .*No space left", output)
    assert re.search("rank 1 raised: rank 0 failed: .*No space left", output)


# It holds the GIL to the end, so that gloo's thread still waits for it, as on a busy machine.
ENDS_BEFORE_GLOO = """
import sys, time, torch, regraft
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
regraft.Checkpointing(torch.nn.Linear(2, 2), sys.argv[1]).save_checkpoint(0, 1)
sys.setswitchinterval(0.5)
torch.distributed.all_reduce(torch.ones(1 << 24), async_op=True)
end = time.monotonic() + 0.2
while time.monotonic() < end: pass
"""


def test_a_loop_that_ends_before_gloo_has_freed_its_tensors_exits_with_0(tmp_path):
    Started("python", "-c", ENDS_BEFORE_GLOO, tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}).finish(0)


@pytest.mark.full
def test_the_other_ranks_wait_for_a_save_that_outlasts_their_groups_timeout(tmp_path):
    assert "raised" not in two_ranks(REPOSITORY / "tests/support/loop.py", tmp_path, "slow").finish()
    assert find_checkpoints(tmp_path)[-1].step == 5
