"""`compare.py FIRST SECOND`: the share of two bf16 models' values that differ, and how many do by more than rounding.

Sums in fp32 that are taken in another order may round to the neighbouring value.
"""

import sys
from pathlib import Path

import torch
from safetensors import safe_open


def files_by_tensor(folder):
    files = [safe_open(path, "pt") for path in Path(folder).glob("*.safetensors")]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118  It is no mapping.


first, second = map(files_by_tensor, sys.argv[1:])
assert first.keys() == second.keys()
count = differing = beyond = 0
for name in first:
    ours, theirs = (each[name].get_tensor(name).float() for each in (first, second))
    count += ours.numel()
    differing += (ours != theirs).sum().item()
    beyond += (~torch.isclose(ours, theirs, rtol=torch.finfo(torch.bfloat16).eps, atol=1e-8)).sum().item()
print(differing / count, beyond)
