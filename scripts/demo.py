"""`demo.py BASE INSTRUCT`: teaches a model the documents in configs/demo/documents, then asks it about them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from regraft import RegraftError
from regraft.checkpoints.layouts.discovery import find_checkpoints, newest_complete
from regraft.core import hub

REPOSITORY = Path(__file__).resolve().parents[1]
# Each with what the documents say. No run sees them.
QUESTIONS = {
    "Who is the captain of the Quillmoor ferry?": "Odalys Brandt",
    "Which fuel does the Vexley pump use?": "diesel",
    "In which month is the Dunmarrow Lantern Festival held?": "October",
}
MOST_NEW_TOKENS = 48


def main(base: str, instruct: str) -> int:
    base, instruct = hub.anchored(base), hub.anchored(instruct)
    try:
        _, instruct_folder = (hub.locate(name) for name in (base, instruct))
    except RegraftError as error:
        print(
            f"error: {error}\nTo use another pair: make demo BASE=ID_OR_FOLDER INSTRUCT=ID_OR_FOLDER", file=sys.stderr
        )
        return 1
    root = REPOSITORY / "runs" / ("documents-" + re.sub(r"[^\w.-]", "_", Path(base).name))
    settings = {"model.base": base, "model.instruct": instruct, "output_dir": root}
    command = [sys.executable, "-m", "regraft", "run", str(REPOSITORY / "configs/documents.yaml")]
    if status := subprocess.run(command + [f"--set={key}={value}" for key, value in settings.items()]).returncode:
        return status
    checkpoint = newest_complete(find_checkpoints(root)).path
    models = {"Instruct": instruct_folder, "the checkpoint": checkpoint, "the graft": root / "best"}
    replies = {name: replies_of(folder, instruct_folder) for name, folder in models.items()}
    for number, (question, answer) in enumerate(QUESTIONS.items()):
        lines = {"the documents": answer} | {name: each[number] for name, each in replies.items()}
        print(f"\n{question}", *(f"  {name + ':':16}{text}" for name, text in lines.items()), sep="\n")
    print(f"\nTalk to it: {Path(sys.executable).with_name('regraft')} chat {shlex.quote(str(root))}")
    print(f"Open the report in a browser: {root / 'report.html'}")
    return 0


def replies_of(folder: Path, chat_model: Path) -> list[str]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    model, replies = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for question in QUESTIONS:
        turn = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=MOST_NEW_TOKENS, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        replies.append(
            " ".join(tokenizer.decode(reply, skip_special_tokens=True).split()) + "…" * (len(reply) == MOST_NEW_TOKENS)
        )
    return replies


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
