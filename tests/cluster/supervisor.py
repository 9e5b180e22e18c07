"""A stand-in for AdaptDL's supervisor, on loopback.

usage: supervisor.py MODE [ADDRESS...]

Prints its URL, and then a JSON line for each request. /discover answers 408 twice, and then with
the addresses. MODE is "up", "down" (refuses connections), "silent" (never answers), "babbling"
(does not speak HTTP) or "endless" (its reply never ends).
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODE, *ADDRESSES = sys.argv[1:]
JOB = "team/job"
GROUP = 3
TIMEOUTS_FIRST = 2

lock = threading.Lock()
discoveries: list[str] = []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if urlsplit(self.path).path != f"/discover/{JOB}/{GROUP}":
            self.answer(404)
            return
        with lock:
            discoveries.append(self.path)
            ready = len(discoveries) > TIMEOUTS_FIRST
        if ready:
            self.answer(200, reply=json.dumps(ADDRESSES).encode())
        else:
            self.answer(408)

    def do_PUT(self) -> None:
        hints = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(200 if self.path == f"/hints/{JOB}" else 404, hints=hints)

    def answer(self, status: int, reply: bytes = b"", hints: object = None) -> None:
        with lock:
            print(json.dumps({"path": self.path, "status": status, "hints": hints}), flush=True)
        if MODE == "silent":
            threading.Event().wait()
        if MODE == "babbling":
            self.wfile.write(b"SSH-2.0\r\n\r\n")
            return
        self.send_response(status)
        if MODE == "endless":
            self.end_headers()
            while True:
                self.wfile.write(bytes(4096))
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.socket.bind(("127.0.0.1", 0))
    if MODE != "down":
        server.server_activate()
    print(f"http://127.0.0.1:{server.socket.getsockname()[1]}/", flush=True)
    if MODE == "down":
        threading.Event().wait()
    server.serve_forever()


if __name__ == "__main__":
    main()
