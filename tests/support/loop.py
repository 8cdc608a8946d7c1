"""`torchrun loop.py FOLDER [kill|fail|slow]`: a hand-written DDP loop with dropout, and the fate of its third save."""

import os
import signal
import sys
import time
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as distributed

from regraft import Checkpointing, RegraftError

folder, fate = (*sys.argv[1:], None)[:2]
distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.3)))
torch.manual_seed(distributed.get_rank())
np.random.seed(distributed.get_rank())
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))
saver = Checkpointing(model, folder, optimizer, scheduler, retention={"checkpoints": {"latest": 2}})
saver.load_model_states()
saver.load_training_states()


def die(*_, fsync=os.fsync):
    if fate == "slow":
        os.fsync = fsync
        return time.sleep(3)
    if fate == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise OSError(28, "No space left on device")


for step in range(saver.step + 1, 6):
    optimizer.zero_grad()
    model(torch.tensor(np.random.rand(4, 8), dtype=torch.float32)).square().mean().backward()
    optimizer.step()
    scheduler.step()
    if fate and step == 3 and distributed.get_rank() == 0:
        os.fsync = die
    if fate == "slow" and step == 3:  # The loop's own group would not wait for that save.
        distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    try:
        saver.save_checkpoint(0, step)
    except RegraftError as error:
        print(f"rank {distributed.get_rank()} raised: {error}\n", end="", flush=True)
        break
    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=600))
distributed.barrier()
distributed.destroy_process_group()
