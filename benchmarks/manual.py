"""A real manual, Debian's update-ca-certificates(8) by Fumitoshi Ukai, and model-written questions about it.

The text comes from this machine's `man`. As with the almanac, no run is given the questions.
"""

import os
import subprocess

from benchmarks.almanac import write_questions

QUESTIONS = {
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


def write_manual(documents, questions):
    documents.mkdir(parents=True, exist_ok=True)
    if not (path := documents / "update-ca-certificates.txt").exists():
        command = ["man", "--no-hyphenation", "--no-justification", "update-ca-certificates"]
        path.write_bytes(subprocess.check_output(command, env=os.environ | {"MANWIDTH": "80"}))
    write_questions(QUESTIONS, questions)
