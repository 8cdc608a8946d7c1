"""What an upload uses of the Hugging Face hub's HTTP API, with Git LFS's batch protocol, for one repository."""

import base64
import hashlib
import json
import math
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN, READ_TOKEN, REPOSITORY = "hf_MayWriteToTheFake", "hf_MayOnlyReadTheFake", "me/model"


class Hub:
    def __init__(self):
        self.url, self.private = None, None  # None: the repository does not exist.
        self.files, self.large_files = {".gitattributes": b"*.safetensors filter=lfs"}, {}
        self.commits, self.uploads, self.refuses_weights = [], [], False
        self.quota, self.limited_commits = math.inf, 0  # In bytes; how many of the next get a 429.

    @property
    def env(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}

    def answer(self, method, path, body, headers):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if method == "PUT":  # A signed address needs no token.
            self.large_files[hashlib.sha256(body).hexdigest()] = body
            self.uploads.append(path)
            return 200, {}
        if token not in (TOKEN, READ_TOKEN):
            return 401, {"error": "Invalid credentials in Authorization header"}
        if token == READ_TOKEN and re.search("create|write|commit|preupload", path):
            return 403, {"error": "You do not have the rights"}
        if path == "/api/repos/create":
            existed = self.private is not None
            self.private = self.private if existed else json.loads(body).get("visibility") == "private"
            return 409 if existed else 200, {"url": f"{self.url}/{REPOSITORY}"}
        if path == "/api/validate-yaml" or path.endswith("/auth-check/write"):
            return 200, {}
        if path.endswith("/info/lfs/objects/batch"):
            new = sum(each["size"] for each in json.loads(body)["objects"] if each["oid"] not in self.large_files)
            if new + sum(map(len, self.large_files.values())) > self.quota:
                self.uploads.append("refused")
                return 403, {"error": "Private repository storage limit reached, please upgrade your plan"}
            return 200, {"transfer": "basic", "objects": list(map(self._batch_entry, json.loads(body)["objects"]))}
        if found := re.fullmatch(f"/{REPOSITORY}/resolve/main/(.+)", path):
            first, last = map(int, re.findall(r"\d+", headers["Range"]))
            return 206, self.files[found[1]][first : last + 1]
        action, _, rest = path.removeprefix(f"/api/models/{REPOSITORY}").strip("/").partition("/main")
        return getattr(self, f"_{action.replace('-', '_') or 'info'}")(rest.strip("/"), body)

    def _batch_entry(self, wanted):
        upload = {"actions": {"upload": {"href": f"{self.url}/storage/{wanted['oid']}"}}}
        return wanted | ({} if wanted["oid"] in self.large_files else upload)

    def _about(self, name):
        content = self.files[name]
        return {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    def _info(self, _, body):
        return 200, {"id": REPOSITORY, "private": self.private}

    def _tree(self, folder, body):
        found = [self._about(name) for name in self.files if name.startswith(f"{folder}/") or not folder]
        return (200, found) if found else (404, {"error": "does not exist"})

    def _paths_info(self, _, body):
        return 200, [self._about(name) for name in parse_qs(body.decode())["paths"] if name in self.files]

    def _preupload(self, _, body):
        names = [each["path"] for each in json.loads(body)["files"]]
        modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
        return 200, {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]}

    def _commit(self, _, body):
        if self.limited_commits and b"lfsFile" in body:
            self.limited_commits -= 1
            return 429, {"error": "You have exceeded the rate limit for repository commits (128 per hour)."}
        if self.refuses_weights and b"lfsFile" in body:
            return 400, {"error": "Refused"}
        changes = [(each["key"], each["value"]) for each in map(json.loads, body.splitlines())][1:]
        for kind, change in changes:
            if kind == "deletedFile":
                del self.files[change["path"]]
            else:
                content = self.large_files[change["oid"]] if kind == "lfsFile" else base64.b64decode(change["content"])
                self.files[change["path"]] = content
        self.commits.append([change["path"] for kind, change in changes if kind != "deletedFile"])
        return 200, {"commitUrl": f"{self.url}/{REPOSITORY}/commit/{'0' * 40}", "commitOid": "0" * 40}


@contextmanager
def serving_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = hub.answer(self.command, unquote(urlsplit(self.path).path), body, self.headers)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            if status == 429:
                self.send_header("Retry-After", "0")
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield hub
        server.shutdown()
