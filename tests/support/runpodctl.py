"""Stands in for runpodctl, with its words and exit statuses. NEW and OLD say what each spelling does.

`accepts` only says so, `stops` also ends the regraft that called it, `forbidden` is a 403, `unknown` is the answer of
version 1, and `fails` that of a pod which stays up.
"""

import json
import os
import sys

import psutil

words = sys.argv[1:]
with open(os.environ["RUNPODCTL_LOG"], "a") as calls:
    print(*words, file=calls)
is_new, pod = words[0] == "pod", words[2]
fate = os.environ.get("RUNPODCTL_NEW" if is_new else "RUNPODCTL_OLD", "accepts")
if fate == "unknown":
    sys.exit('Error: unknown command "pod" for "runpodctl"')
if fate == "forbidden":
    sys.exit('{"error":"failed to stop pod: api error: (status 403)"}' if is_new else "Error: statuscode 403")
if fate == "fails":
    print(f'pod "{pod}" stop failed; status is RUNNING')
elif is_new:
    print(json.dumps({"id": pod, "desiredStatus": "EXITED", "env": {"MY_PASSPHRASE": "of the pod"}}, indent=2))
else:
    print(f'pod "{pod}" stopped')
if fate == "stops":
    psutil.Process().parent().parent().kill()  # Its own parent is the guard.
