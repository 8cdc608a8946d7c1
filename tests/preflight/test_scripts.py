"""What preflight knows of the user's own script: where it saves, whether it can resume, and its batch."""

import json

import pytest
import torch
from transformers import TrainingArguments

from tests.support.models import add_checkpoint

PLAIN = "import torch\nfrom transformers import Trainer\n\nTrainer(...).train()\n"
RESUME = 'train.script_args=[--from, "{resume}"]'


@pytest.fixture
def script(config, tmp_path):
    def write(*settings, source=PLAIN, **own):
        (tmp_path / "t.py").write_text(source)
        (tmp_path / "t.json").write_text(json.dumps(own))
        return config("train.script=t.py", "train.script_config=t.json", *settings)

    return write


def test_a_script_that_is_known_to_save_elsewhere_is_refused(preflight, script):
    for settings, own in (
        ((), {"output_dir": "elsewhere"}),
        ((), {"training": {"output_dir": "out/below"}}),
        (["train.script_args=[--output_dir=elsewhere]"], {"output_dir": "out"}),
    ):
        assert "files: your script has output_dir" in preflight(script(*settings, **own), status=1)["error"]


def test_a_script_that_may_save_in_the_right_place_is_not_refused(preflight, script):
    preflight(script('train.script_args=[--to, "{output_dir}"]', output_dir="elsewhere"))
    preflight(script(source="import os; os.environ['REGRAFT_OUTPUT_DIR']", output_dir="elsewhere"))
    preflight(script(logging={"output_dir": "logs"}, training={"output_dir": "./out"}))
    for theirs in ("${ROOT}/out", "."):
        assert "files:" in preflight(script(output_dir=theirs))["warning"]


def test_a_script_with_no_way_to_resume_is_refused_once_it_has_steps_left(preflight, script, family, tmp_path):
    preflight(script())
    add_checkpoint(tmp_path / "out", family, 1, max_steps=2)
    assert "has no way to resume from checkpoint-1" in preflight(script(), status=1)["error"]
    preflight(script(), "--restart")
    add_checkpoint(tmp_path / "out", family, 2, max_steps=2)
    preflight(script(output_dir="where/the/finished/run/was"))


def test_a_script_that_may_resume_is_not_refused(preflight, script, family, tmp_path):
    add_checkpoint(tmp_path / "out", family, 1)
    preflight(script(RESUME))
    preflight(script(auto_resume=True))
    for source in (PLAIN.replace("train()", "train(True)"), PLAIN + "get_last_checkpoint()", "import my_trainer"):
        preflight(script(source=source))


def test_another_process_count_is_refused_until_the_scripts_batch_is_adjusted(preflight, script, family, tmp_path):
    saved = TrainingArguments("out", per_device_train_batch_size=2, gradient_accumulation_steps=4, use_cpu=True)
    torch.save(saved, add_checkpoint(tmp_path / "out", family, 1) / "training_args.bin")
    two = RESUME, "train.processes=2"
    assert "from 8 to 16 sequences" in preflight(script(*two, gradient_accumulation_steps=4), status=1)["error"]
    assert "global batch" not in str(preflight(script(*two, gradient_accumulation_steps=2))["findings"])
    assert "from 8 to 12 sequences" in preflight(script(*two, gradient_accumulation_steps=3))["ok"]
    assert "may change the global batch" in preflight(script(*two))["warning"]


def test_a_script_that_would_delete_its_grafts_is_refused(preflight, script, family, tmp_path):
    assert "rotation:" in preflight(script(save_total_limit=2), status=1)["error"]
    assert "rotation:" in preflight(script("train.script_args=[--save_total_limit, '2']"), status=1)["error"]
    for way_on in ("merge.out=grafts", "model.instruct=null"):
        assert "rotation" not in str(preflight(script(way_on, save_total_limit=2))["findings"])
    add_checkpoint(tmp_path / "out", family, 2, max_steps=2)
    preflight(script(save_total_limit=2))
    preflight(script(save_total_limit=2), "--restart", status=1)
