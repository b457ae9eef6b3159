"""An HTTP server on 127.0.0.1 for a folder. It counts what it sends, and can be slow, fail and cut its replies."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import re
import threading
import time
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

_PIECE = 256 << 10


class Server(ThreadingHTTPServer):
    """A context manager. The attributes may be changed while it runs.

    Attributes:
        ranges, stamps, lengths: whether it serves byte ranges, gives ETags and gives Content-Length.
        delay: seconds before each reply.
        rate: bytes a second for all replies together.
        failing: the share of requests that get a 503, no reply, or a reply cut in the middle.
        cut_after: every reply is cut after this many bytes.
        secret: a request must have it in its query or its Authorization header.
        sent: the bytes sent of each file.
    """

    request_queue_size = 128

    def __init__(self, folder: str | Path, **settings: Any) -> None:
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, directory=str(folder)))
        self.ranges = self.stamps = self.lengths = True
        self.delay, self.rate, self.failing, self.cut_after, self.secret = 0.0, None, 0.0, None, None
        vars(self).update(settings)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent, self.requests, self.faults = Counter[str](), 0, 0
        self.random, self.lock, self.link_free = random.Random(0), threading.Lock(), 0.0

    def __enter__(self) -> Server:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.shutdown()
        self.server_close()

    def take_count(self) -> int:
        """The bytes sent since the last call."""
        with self.lock:
            total, self.sent = self.sent.total(), Counter()
        return total


class _Handler(SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Server

    def log_message(self, *_: Any) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        server, path = self.server, self.translate_path(self.path)
        time.sleep(server.delay)
        with server.lock:
            fault = server.random.choice(["503", "drop", "cut"]) if server.random.random() < server.failing else None
            server.requests, server.faults = server.requests + 1, server.faults + bool(fault)
        if server.secret and server.secret not in self.path + self.headers.get("Authorization", ""):
            self.send_error(403)
        elif fault == "503":
            self.send_error(503)
        elif fault == "drop":
            self.close_connection = True
        elif os.path.isfile(path):
            with open(path, "rb") as file:
                self._send_file(file, fault == "cut")
        else:
            super().do_GET() if self.command == "GET" else super().do_HEAD()

    def _send_file(self, file: Any, cut: bool) -> None:
        server, found = self.server, os.fstat(file.fileno())
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = 0, found.st_size
        if asked:
            start, stop = int(asked[1]), min(int(asked[2] or stop) + 1, stop)
            if start >= stop:
                return self.send_error(416)
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{found.st_size}")
        if server.stamps:
            self.send_header("ETag", f'"{found.st_mtime_ns}-{found.st_size}"')
        self.send_header(*(("Content-Length", str(stop - start)) if server.lengths else ("Connection", "close")))
        self.end_headers()
        if self.command == "HEAD":
            return
        end = (start + stop) // 2 if cut else min(stop, start + (server.cut_after or stop))
        self.close_connection |= end < stop
        for at in range(start, end, _PIECE):
            size = min(_PIECE, end - at)
            with server.lock:
                server.sent[os.path.basename(file.name)] += size
                due = server.link_free = max(server.link_free, time.monotonic()) + size / (server.rate or float("inf"))
            time.sleep(max(due - time.monotonic(), 0))
            self.connection.sendfile(file, at, size)
