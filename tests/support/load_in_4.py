"""Loads each folder with whichever transformers is on the path, and leaves its logits and tokens beside it."""

import sys

import torch
import transformers

assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    config = transformers.AutoConfig.from_pretrained(folder)
    model, loading = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.arange(48)[None] % 32, use_cache=False).logits
    chat = words.apply_chat_template([{"role": "user", "content": "w1 w2"}], add_generation_prompt=True)
    found = {"logits": logits, "chat": chat, "special": sorted(words.all_special_tokens)}
    torch.save(found | {"loading": [str(each) for kind in loading.values() for each in kind]}, f"{folder}.pt")
