import time

import pytest

from regraft.launch.output import Output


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
