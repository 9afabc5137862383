"""MinIO on loopback, behind a proxy that can spoil its replies."""

import http.client
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MINIO = shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio", "bin"))
KEY = "dummy-key"
SECRET = "dummy-secret"


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream = upstream
        self.reset()

    def reset(self):
        self.requests = []
        self.open = 0
        self.most_open = 0
        self.fault = lambda method, path: None  # or "error", "slow", "hang-up", "cut" or "flip"

    def handle_error(self, *_):
        """A client that gives up is no fault of the proxy's."""

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # botocore's own retries wait for seconds, and would hide ours
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "no_proxy": "127.0.0.1",
        }


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path))
        fault = proxy.fault(self.command, self.path)
        if fault == "error":
            return self.send_error(500)
        if fault == "slow":
            proxy.open += 1
            proxy.most_open = max(proxy.most_open, proxy.open)
            time.sleep(0.02)
            proxy.open -= 1
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream)
        upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        reply = upstream.getresponse()
        data = reply.read()
        upstream.close()
        self.close_connection = fault in ("hang-up", "cut")
        if fault != "hang-up":  # which comes after the server has acted
            self.send_response_only(reply.status)
            for header in reply.getheaders():
                if header[0] not in ("Transfer-Encoding", "Connection"):
                    self.send_header(*header)
            if reply.getheader("Content-Length") is None:
                self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write({"cut": data[: len(data) // 2], "flip": data[::-1]}.get(fault, data))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


@contextmanager
def serve(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    command = [MINIO, "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
    with subprocess.Popen(command, env=settings | {"HOME": str(folder)}) as server, Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            while not _ready(port):
                assert server.poll() is None, "MinIO did not start"
                time.sleep(0.05)
            yield proxy
        finally:
            proxy.shutdown()
            server.kill()


def _ready(port):
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False
