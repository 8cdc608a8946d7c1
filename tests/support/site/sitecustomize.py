"""Runs first in each Python that a test starts. It speeds up its start and its exit, by collecting garbage rarely.

It also makes the built-in trainer die at a chosen point, once each.

SABOTAGE is JSON: {"marks": FOLDER, "kill_in_step": N, "kill_in_save": N, "hang_in_step": N, "largest_batch": N}.
"""

import atexit
import gc
import json
import os
import signal
import sys


def _die_once(marks, name):
    if os.environ.get("RANK", "0") == "0" and not os.path.exists(path := os.path.join(marks, name)):
        os.mkdir(path)
        os.kill(os.getpid(), signal.SIGKILL)


def _arm(marks, kill_in_step=None, kill_in_save=None, hang_in_step=None, largest_batch=1000):
    import torch
    from transformers import Trainer

    step, save = Trainer.training_step, Trainer._save_rng_state

    def training_step(self, model, inputs, *rest):
        if len(inputs["input_ids"]) > largest_batch:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if self.state.global_step + 1 == kill_in_step:
            _die_once(marks, "step")
        if self.state.global_step + 1 == hang_in_step:
            signal.pause()
        return step(self, model, inputs, *rest)

    def save_rng_state(self, folder):
        if self.state.global_step == kill_in_save:
            _die_once(marks, "save")
        return save(self, folder)

    Trainer.training_step, Trainer._save_rng_state = training_step, save_rng_state


gc.set_threshold(200_000)
atexit.register(gc.freeze)
if "regraft.train.builtin.entry" in sys.orig_argv[1:4] and "SABOTAGE" in os.environ:
    _arm(**json.loads(os.environ["SABOTAGE"]))
