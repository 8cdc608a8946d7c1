"""The `residuals` package, summing in fp32 and saving bf16. `residuals_package.py OUT CHECKPOINT RESIDUAL`"""

import sys

import torch
from residuals import Residuals

out, checkpoint, residual_folder = sys.argv[1:]
residual = Residuals.from_pretrained(residual_folder)
residual.apply(checkpoint).to(torch.bfloat16).save_pretrained(out)
residual.instruct_tokenizer.save_pretrained(out)
