"""Two real manuals, with model-written questions about them.

One is Debian's update-ca-certificates(8), by Fumitoshi Ukai, from this machine's `man`. The other is a page of release
0.1's own Markdown docs.
"""

import os
import subprocess

from benchmarks.released import RELEASED, REPOSITORY
from regraft.data.questions import Question

ABOUT_THE_MAN_PAGE = {
    "Which directory does update-ca-certificates keep up to date?": "/etc/ssl/certs",
    "What is the name of the single file that update-ca-certificates builds?": "ca-certificates.crt",
    "Which configuration file does update-ca-certificates use?": "ca-certificates.conf",
    "Under which directory are the certificates that ca-certificates.conf lists?": "/usr/share/ca-certificates",
    "Where do I put a local certificate so that update-ca-certificates trusts it?": "/usr/local/share/ca-certificates",
    "Which file extension does update-ca-certificates require of a certificate?": ".crt|crt",
    "Which program does update-ca-certificates call before it ends?": "run-parts",
    "In which directory are the hooks of update-ca-certificates?": "update.d",
    "Which option makes update-ca-certificates remove the old symlinks?": "--fresh|-f",
    "Which option makes update-ca-certificates print the output of openssl rehash?": "--verbose|-v",
    "What does update-ca-certificates remove when it is given --fresh?": "symlinks|symlink",
    "What kind of line starts with # in the configuration of update-ca-certificates?": "comment|comments",
    "For update-ca-certificates, what is a certificate whose line starts with !?": "deselected|deactivated",
    "Who is the author of the manual page of update-ca-certificates?": "Ukai",
    "For which project was the manual page of update-ca-certificates written?": "Debian",
}
ABOUT_THE_MARKDOWN = {
    "Which flag of regraft scales what training changed?": "--domain-scale",
    "Which config key holds a blend's domain scale?": "graft.domain_scale",
    "Which command searches for how much of the training to keep?": "tune",
    "Which command tries a blend before it is written?": "chat",
    "In which precision is a blend computed?": "fp32",
    "How many checkpoints can a blend take at most?": "100",
    "Which flag must be added beside --residual to use a domain scale?": "--base",
    "What happens when a flag that takes one value is given twice?": "warns|warning|the last one counts",
    "Which checkpoint of a blend supplies the config and the vocabulary?": "first",
    "Which model do a blend's chat settings come from?": "instruct",
    "What does a blend use for the rows of tokens that the checkpoints added?": "mean|average",
    "What happens to a blend if its checkpoints differ in shapes?": "refused",
    "Which flag allows a further residual that lacks a layer's matrix?": "--allow-partial",
    "Which flag allows a blend whose values show another model?": "--allow-unrelated",
    "Which command stores what a model that was tuned from the instruct model added?": "extract",
    "When is a blend's undo record larger?": "small",
}


def write_man_page(documents):
    if not (path := documents / "update-ca-certificates.txt").exists():
        command = ["man", "--no-hyphenation", "--no-justification", "update-ca-certificates"]
        path.write_bytes(subprocess.check_output(command, env=os.environ | {"MANWIDTH": "80"}))
    return [Question(text, right.split("|")) for text, right in ABOUT_THE_MAN_PAGE.items()]


def write_markdown(documents):
    if not (path := documents / "blending.md").exists():
        path.write_bytes(subprocess.check_output(["git", "show", f"{RELEASED}:docs/blending.md"], cwd=REPOSITORY))
    return [Question(text, right.split("|")) for text, right in ABOUT_THE_MARKDOWN.items()]


# Each writes its manual into a folder, and returns the questions.
MANUALS = {"man": write_man_page, "markdown": write_markdown}
