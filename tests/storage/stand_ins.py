"""Servers on 127.0.0.1 that speak as much of each store's protocol as its real client needs for reading."""

import base64
import contextlib
import gzip
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
TOKEN = "dummy-t0ken-of-a-test"
_versions = itertools.count(1)


class Stored(NamedTuple):
    data: bytes
    version: int
    is_gzip: bool = False
    edits: int = 0


class Store(ThreadingHTTPServer):
    """`log` has each request's path, and `sent` counts the bytes of objects.

    `fault` may give a status and headers for a path, and `cuts` is the number of objects' bodies still to be cut.
    """

    request_queue_size, page_size = 128, 1000

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.objects, self.log, self.sent, self.fault, self.cuts = {}, [], 0, lambda path: None, 0
        vars(self).pop("page_size", None)

    def put(self, key, data, encoded=False):
        self.objects[key] = Stored(gzip.compress(data, 1) if encoded else data, next(_versions), encoded)

    def page(self, prefix, token, most, objects=None):
        """The keys and the folders of one page of a listing, and the next token."""
        keys = (key for key in objects or self.objects if key.startswith(prefix))
        names = sorted({prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in keys})
        start = int(token or 0)
        stop = start + min(int(most or self.page_size), self.page_size)
        folders = [name for name in names[start:stop] if name.endswith("/") and name != prefix]
        return [n for n in names[start:stop] if n not in folders], folders, str(stop) if stop < len(names) else ""

    def refusal(self, status):
        return b""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.log.append(self.path)
        if fault := self.server.fault(self.path):
            return self.reply(fault[0], self.server.refusal(fault[0]), fault[1])
        url = urlsplit(self.path)
        self.server.answer(self, unquote(url.path), dict(parse_qsl(url.query)))

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=(), cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.close_connection |= cut
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def json(self, content, headers=()):
        self.reply(200, json.dumps(content).encode(), headers)

    def xml(self, text):
        self.reply(200, f'<?xml version="1.0" encoding="utf-8"?>{text}'.encode(), {"Content-Type": "application/xml"})

    def object(self, stored, headers, inflates=False):
        data, status, server = memoryview(stored.data), 200, self.server
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("x-ms-range") or self.headers.get("Range", ""))
        if stored.is_gzip and inflates and "gzip" not in self.headers.get("Accept-Encoding", ""):
            data, asked = gzip.decompress(data), None
        elif stored.is_gzip:
            headers["Content-Encoding"] = "gzip"
        if asked and int(asked[1]) >= len(data):
            return self.reply(416, server.refusal(416))
        if asked:
            start, stop = int(asked[1]), min(int(asked[2]) + 1, len(data))
            status, headers["Content-Range"], data = 206, f"bytes {start}-{stop - 1}/{len(data)}", data[start:stop]
        with server.lock:
            cut = self.command == "GET" and server.cuts > 0
            server.sent, server.cuts = server.sent + len(data) * (self.command == "GET"), server.cuts - cut
        self.reply(status, data, headers, cut)


class Http(Store):
    """It treats objects that are stored as gzip as storage.googleapis.com does."""

    def __init__(self):
        super().__init__()
        self.url, self.options = self.endpoint, {}

    def answer(self, request, path, query):
        key = path[1:]
        if stored := self.objects.get(key):
            headers = {"ETag": f'"{stored.version}"'}
            if stored.is_gzip:
                headers |= {"x-goog-stored-content-encoding": "gzip", "x-goog-stored-content-length": len(stored.data)}
            elif key.endswith("/"):
                headers["Content-Type"] = "text/html"
            return request.object(stored, headers, inflates=True)
        keys, folders, _ = self.page(key and key.rstrip("/") + "/", 0, 0)
        if not keys + folders:
            return request.reply(404)
        if not path.endswith("/"):
            return request.reply(301, headers={"Location": f"{path}/"})
        links = "".join(f'<a href="{quote(name[len(key) :])}">x</a>' for name in keys + folders)
        request.reply(200, links.encode(), {"Content-Type": "text/html"})


class S3(Store):
    def __init__(self):
        super().__init__()
        self.url, self.options = "s3://box", {"endpoint_url": self.endpoint, "key": "dummy", "secret": TOKEN}

    def refusal(self, status):
        code = {403: "AccessDenied", 404: "NoSuchKey", 416: "InvalidRange", 503: "SlowDown"}.get(status, "Other")
        return f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode()

    def answer(self, request, path, query):
        if "list-type" not in query:
            if stored := self.objects.get(path.removeprefix("/box/")):
                return request.object(stored, {"ETag": f'"{stored.version}"', "Last-Modified": DATE})
            return request.reply(404, self.refusal(404))
        keys, folders, token = self.page(
            query.get("prefix", ""), query.get("continuation-token"), query.get("max-keys")
        )
        text = f"<IsTruncated>{str(bool(token)).lower()}</IsTruncated>"
        text += f"<NextContinuationToken>{token}</NextContinuationToken>"
        for key, stored in zip(keys, map(self.objects.get, keys)):
            facts = f'<Size>{len(stored.data)}</Size><ETag>"{stored.version}"</ETag>'
            text += f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>"
        text += "".join(f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>" for name in folders)
        request.xml(f"<ListBucketResult>{text}</ListBucketResult>")


class Gcs(Store):
    def __init__(self):
        super().__init__()
        self.url, self.options = "gs://box", {"endpoint_url": self.endpoint, "token": "anon", "project": "dummy"}

    def refusal(self, status):
        return json.dumps({"error": {"code": status, "message": "no"}}).encode()

    def described(self, key):
        data, version, _, edits = self.objects[key]
        return {"name": key, "size": str(len(data)), "generation": str(version), "etag": f"{version}.{edits}"}

    def answer(self, request, path, query):
        if not (key := path.partition("/b/box/o")[2][1:]):
            keys, folders, token = self.page(query.get("prefix", ""), query.get("pageToken"), query.get("maxResults"))
            page = {"kind": "storage#objects", "items": list(map(self.described, keys)), "prefixes": folders}
            return request.json(page | ({"nextPageToken": token} if token else {}))
        stored = self.objects.get(key)
        if not stored or int(query.get("generation", stored.version)) != stored.version:
            return request.reply(404, self.refusal(404))
        if query.get("alt") != "media":
            return request.json(self.described(key))
        request.object(stored, {"x-goog-generation": stored.version}, inflates=True)


class Azure(Store):
    def __init__(self):
        super().__init__()
        key = base64.b64encode(TOKEN.encode()).decode()
        text = f"DefaultEndpointsProtocol=http;AccountName=dummy;AccountKey={key};BlobEndpoint={self.endpoint}/dummy;"
        self.url, self.options = "az://box", {"connection_string": text}

    def answer(self, request, path, query):
        if query.get("comp") != "list":
            if stored := self.objects.get(path.removeprefix("/dummy/box/")):
                headers = {"ETag": f'"0x{stored.version}"', "Last-Modified": DATE, "x-ms-blob-type": "BlockBlob"}
                return request.object(stored, headers)
            return request.reply(404, headers={"x-ms-error-code": "BlobNotFound"})
        keys, folders, token = self.page(query.get("prefix", ""), query.get("marker"), query.get("maxresults"))
        text = "".join(f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders)
        for key, stored in zip(keys, map(self.objects.get, keys)):
            facts = f"<Etag>0x{stored.version}</Etag><Content-Length>{len(stored.data)}</Content-Length>"
            text += (
                f"<Blob><Name>{escape(key)}</Name><Properties>{facts}<BlobType>BlockBlob</BlobType></Properties></Blob>"
            )
        text = f"<Delimiter>/</Delimiter><Blobs>{text}</Blobs><NextMarker>{token}</NextMarker>"
        request.xml(f'<EnumerationResults ContainerName="box">{text}</EnumerationResults>')


class Hub(Store):
    """A commit is made whenever the branch is asked for. With a `cdn`, requests for bytes are sent on to that."""

    def __init__(self):
        super().__init__()
        self.url, self.options = "hf://datasets/owner/box", {"endpoint": self.endpoint, "token": TOKEN}

    def reset(self):
        super().reset()
        self.commits, self.cdn = {}, None

    def answer(self, request, path, query):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return request.reply(401, headers={"X-Error-Message": "Access to the dataset is restricted."})
        if path.startswith("/api/datasets/owner/box/revision/"):
            self.commits[commit := f"{next(_versions):040x}"] = dict(self.objects)
            return request.json({"id": "owner/box", "sha": commit})
        action, commit, key = re.fullmatch(r".*?/owner/box/(tree|resolve)/(\w+)/?(.*)", path).groups()
        objects = self.commits[commit]
        if action == "resolve" and self.cdn:
            return request.reply(302, headers={"Location": f"{self.cdn.url}/{quote(key)}?signed={len(self.log)}"})
        if action == "resolve":
            return request.object(objects[key], {})
        keys, folders, token = self.page(key and f"{key}/", query.get("cursor"), 0, objects)
        if not keys + folders:
            return request.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        page = [{"type": "file", "path": k, "size": len(objects[k].data), "oid": str(objects[k].version)} for k in keys]
        page += [{"type": "directory", "path": name[:-1], "size": 0, "oid": "0"} for name in folders]
        request.json(page, {"Link": f'<{self.endpoint}{quote(path)}?cursor={token}>; rel="next"'} if token else {})
