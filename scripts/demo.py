"""`demo.py BASE INSTRUCT`: teaches a model the documents in configs/demo/documents, then asks it about them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from regraft import RegraftError
from regraft.checkpoints.layouts.discovery import find_checkpoints, newest_complete
from regraft.core import hub
from regraft.inference.chat import greedy_replies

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
    from regraft.inference.local import LocalChatModel
    from regraft.inference.models import Loader

    model = LocalChatModel(folder.name, Loader("cpu").from_folder(folder, chat_model), len(QUESTIONS))
    replies = greedy_replies(model, list(QUESTIONS), MOST_NEW_TOKENS)
    return [" ".join(reply.text.split()) + ("" if reply.is_whole else "…") for reply in replies]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
