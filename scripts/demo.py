"""`demo.py BASE INSTRUCT`: runs the pipeline on configs/demo.yaml, then compares the models."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from regraft import RegraftError, hub
from regraft.layouts.discovery import find_checkpoints

REPOSITORY = Path(__file__).resolve().parents[1]
QUESTION = "What is a tide mill? Answer in one sentence."
MOST_NEW_TOKENS = 64


def main(base: str, instruct: str) -> int:
    base, instruct = hub.anchored(base), hub.anchored(instruct)
    try:
        folders = [hub.locate(name) for name in (base, instruct)]
    except RegraftError as error:
        print(
            f"error: {error}\nTo use another pair: make demo BASE=ID_OR_FOLDER INSTRUCT=ID_OR_FOLDER", file=sys.stderr
        )
        return 1
    root = REPOSITORY / "runs" / ("demo-" + re.sub(r"[^\w.-]", "_", Path(base).name))
    settings = {"model.base": base, "model.instruct": instruct, "output_dir": root}
    command = [sys.executable, "-m", "regraft", "run", str(REPOSITORY / "configs/demo.yaml")]
    if status := subprocess.run(command + [f"--set={key}={value}" for key, value in settings.items()]).returncode:
        return status
    checkpoint = find_checkpoints(root)[-1].path
    compare({"base": folders[0], "checkpoint": checkpoint, "instruct": folders[1], "grafted": checkpoint / "residued"})
    print(f"\nTalk to the grafted model: {Path(sys.executable).with_name('regraft')} chat {shlex.quote(str(root))}")
    print(f"Open the report in a browser: {root / 'report.html'}")
    return 0


def compare(models: dict[str, Path]) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    # One tokenizer for all, since the base and the raw checkpoint have no chat template.
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["grafted"])
    text = tokenizer((REPOSITORY / "configs/demo/held-out.txt").read_text(), return_tensors="pt")["input_ids"]
    turn = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    print(f"\nLoss on held-out domain text (lower is better), and the reply to {QUESTION!r}")
    for name, folder in models.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            loss = model(text, labels=text).loss.item()
            tokens = model.generate(**prompt, max_new_tokens=MOST_NEW_TOKENS, do_sample=False)[0]
        reply = tokens[prompt["input_ids"].shape[1] :]
        ending = "stops by itself" if len(reply) < MOST_NEW_TOKENS else f"cut off after {MOST_NEW_TOKENS} tokens"
        print(f"\n{name}: domain loss {loss:.3f}; {ending}\n  {tokenizer.decode(reply, skip_special_tokens=True)!r}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
