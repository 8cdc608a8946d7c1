import shutil

import peft
import torch

from tests.support.models import load_whole, save


def train_adapter(family, **settings):
    """Replaces the checkpoint, and returns the folder of peft's own merge."""
    model = peft.get_peft_model(load_whole(family.base), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.01 * torch.randn_like(weight) * weight.requires_grad
    shutil.rmtree(family.checkpoint)
    model.save_pretrained(family.checkpoint)
    return save(model.merge_and_unload(), family.base.parent / "merged")
