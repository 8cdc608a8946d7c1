"""The built-in trainer keeps its global batch when it resumes in another number of processes."""

import shutil

import pytest
import torch

from tests.support.models import weights

FOUR_A_STEP = ("train.args.gradient_accumulation_steps=2", "train.args.learning_rate=0.01", "train.retries=0")


@pytest.mark.full
def test_the_global_batch_is_kept_or_the_run_is_refused(train, flow_here, config, tmp_path):
    def preflight(processes, *settings, status=0):
        path = config(*FOUR_A_STEP, f"train.processes={processes}", *settings)
        return flow_here("preflight", path, status=status)

    train(config(*FOUR_A_STEP))
    preflight(3)  # The run has finished.
    unbroken = weights(shutil.move(tmp_path / "out/checkpoint-4", tmp_path / "unbroken"))
    assert "from 4 to 12 sequences" in preflight(3, status=1)
    assert "from 4 to 3" in preflight(3, "train.args={per_device_train_batch_size: 1, gradient_accumulation_steps: 1}")
    assert "global batch" not in preflight(2, "train.args.gradient_accumulation_steps=1")
    assert "micro-batch 1, accumulation 1" in preflight(4)

    flow_here("train", config(*FOUR_A_STEP, "train.processes=2"))
    torch.testing.assert_close(weights(tmp_path / "out/checkpoint-4"), unbroken, atol=1e-4, rtol=0)
    longer = "train.args.max_steps=8"  # With other settings, the last attempt's batch is not remembered.
    assert "micro-batch 2, accumulation 1" in preflight(2, longer)
    assert "global batch" not in preflight(1, longer)
