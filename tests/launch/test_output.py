import time

import pytest

from regraft.train.launch.output import Output, Resuming


def test_progress_has_loss_rate_time_left_and_cost(monkeypatch):
    now = [3600.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    output = Output(price_per_hour=2, started=0)
    output.read("step 10/120 loss 2.5000 tokens 10000")
    now[0] += 360
    output.read("step 20/120 loss 2.2500 tokens 730000")
    assert output.summary == "step 20/120, loss 2.2500, 2,000 tokens/s, 1:00:00 left, cost 2.20 of about 4.20"


def test_trainers_own_lines_are_read_and_other_bars_are_not():
    output = Output()
    for line in (
        "Loading weights: 100%|██| 272/272 [00:01<00:00]",
        " 10%|█ | 5/50 [00:01<00:09,  5.00it/s]",
        "{'loss': '1.25', 'grad_norm': '2.1', 'epoch': '0.1'}",
        "100%|██| 3/3 [00:01<00:00,  5.00it/s]",
        "{'eval_loss': '9.0'}",
    ):
        output.read(line)
    assert (output.step, output.total, output.loss) == (5, 50, 1.25)


@pytest.mark.parametrize(
    ("line", "has_diverged"),
    [
        ("best loss: inf", False),
        ("eval loss: nan", False),
        ("loss: nan means that the rate is too high", False),
        ("step 5 | loss 2.1 | best loss: inf", False),
        ("step 5: eval loss: nan", False),
        ("[validation] step 5, loss: nan", False),
        ("step 5 aux loss nan", False),
        ("{'eval_loss': nan, 'epoch': 1.0}", False),
        ("step 5 loss nan", True),
        ("Epoch 1, batch 7: train loss = inf", True),
        ("{'loss': nan, 'epoch': 0.1}", True),
        (" iteration 3/ 4 | consumed samples: 12 | lm loss: nan |", True),
        (" 10%|█ | 5/50 [00:01<00:09,  5.00it/s, loss=nan]", True),
    ],
)
def test_only_the_training_loss_of_a_step_can_stop_a_trainer_and_a_setting_turns_that_off(line, has_diverged):
    output, indifferent = Output(), Output(stops_on_nan=False)
    output.read(line)
    indifferent.read(line)
    assert (bool(output.permanent_error), indifferent.permanent_error) == (has_diverged, None)


def bars(*steps, total=600):
    return [f" 1%|▏    | {step}/{total} [00:01<01:00, 9.9it/s]" for step in steps]


@pytest.mark.parametrize(
    ("lines", "is_trainer", "starts_again"),
    [
        (bars(0, 1, 2), True, True),
        (["step 10/600 loss 2.3", "step 20/600 loss 2.2"], False, True),
        (bars(0, 101, 102), True, False),
        (bars(0, 1, 2, 3), False, False),  # A loop that skips the batches that it has seen.
        (bars(1, 2, 3, total=900), True, False),  # The bar of an evaluation.
        (["step 1/500 loss 2.3", "step 2/500 loss 2.2"], False, False),  # It counts the steps that are left.
        (["loaded: step 50/600 loss 2.3", "step 101/600 loss 2.2", "recall step 40/600 loss 2.4"], False, False),
    ],
)
def test_only_training_before_the_resume_point_counts_as_starting_again(lines, is_trainer, starts_again):
    output = Output(resuming=Resuming("checkpoint-100", 100, [600], is_trainer))
    for line in lines:
        output.read(line)
    assert (output.permanent_error is not None) == starts_again
