"""A real S3 server, SeaweedFS, and a relay in front of it that can cut an upload short."""

import json
import re
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from regraft.core.process.ports import free_port
from tests.support.commands import BIN, Started

KEY, SECRET = "regraft-tests", "secret-of-the-test-server"


@contextmanager
def serving_s3(folder):
    """Yields its port, and a client."""
    import s3fs

    # The product's may not make buckets: for one that may, this server makes them on the first write.
    rights = {KEY: ["Read", "Write", "List"], "admin": ["Admin"]}
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in rights.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    options = [f"-{part}.port={port}" for part, port in ports.items()]
    options += [f"-{part}.port.grpc={free_port()}" for part in ports]
    options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"]
    options += ["-master.volumeSizeLimitMB=256", "-volume.max=0", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    server = Started(BIN.parent / "seaweedfs/bin/weed", "server", "-s3", *options, cwd=folder)
    address = f"http://127.0.0.1:{ports['s3']}"
    client = s3fs.S3FileSystem(key="admin", secret=SECRET, endpoint_url=address, use_listings_cache=False)

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3"])):
            return True

    try:
        server.wait_until(listens)
        client.mkdir("bucket")
        yield ports["s3"], client
    finally:
        server.kill_all()


class Relay(socketserver.ThreadingTCPServer):
    """Notes each object that is put. Once `stall_at` shows in a request, it passes no more of that request on."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.puts, self.stall_at, self.stalled = port, [], None, threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, stalls = self.server, False
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.port)) as upstream:
            while True:
                source = select.select([self.request, upstream], [], [])[0][0]
                if not (chunk := source.recv(1 << 16)):
                    return
                if source is upstream:
                    self.request.sendall(chunk)
                elif stalls:
                    upstream.sendall(chunk[:100] * (not relay.stalled.is_set()))
                    relay.stalled.set()
                else:
                    if found := re.match(rb"PUT /bucket/(\S+)", chunk):
                        relay.puts.append(found[1].decode())
                        stalls = bool(relay.stall_at) and relay.stall_at in relay.puts[-1]
                    upstream.sendall(chunk[: chunk.index(b"\r\n\r\n") + 4] if stalls else chunk)
