"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use, with generations and preconditions."""

import base64
import hashlib
import itertools
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url, size = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        self.query, body = dict(parse_qsl(url.query)), self.rfile.read(size)
        if len(body) < size:  # Its sender was killed.
            return
        parts = re.fullmatch(r"/(?:\w+/)?storage/v1/b/bucket(/o)?(?:/(.+))?/?", url.path)
        with self.server.lock:
            status, content, headers = self.answer(*parts.groups(), body) if parts else (404, {}, {})
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *_):
        pass

    def answer(self, of_objects, path, body):
        objects = self.server.objects
        if not of_objects:
            return 200, {"kind": "storage#bucket", "name": "bucket"}, {}
        if not path:
            return self.listing() if self.command == "GET" else self.upload(body)
        name, _, moved = map(unquote, path.partition("/moveTo/o/"))
        if name not in objects:
            return 404, {"error": {"code": 404, "message": "No such object"}}, {}
        if refusal := self.unmet(name):
            return refusal
        if moved:
            return self.store(moved, objects.pop(name)[1])
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        return (
            self.download(*objects[name]) if self.query.get("alt") == "media" else (200, objects[name][0], {})
        )

    def unmet(self, name):
        generation = self.server.objects[name][0]["generation"] if name in self.server.objects else "0"
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, {}, {}
        return (304, b"", {}) if self.query.get("ifGenerationNotMatch") == generation else None

    def download(self, about, data):
        headers = {"x-goog-generation": about["generation"]}
        if not (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start, stop = (int(asked[1]), int(asked[2] or len(data)) + 1) if asked[1] else (-int(asked[2]), None)
        if not (span := range(len(data))[start:stop]):
            return 416, {}, {}
        return 206, data[start:stop], headers | {"Content-Range": f"bytes {span[0]}-{span[-1]}/{len(data)}"}

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name, (about, _) in sorted(self.server.objects.items()):
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and slash and self.query.get("delimiter"):
                folders.add(f"{prefix}{first}/")
            elif name.startswith(prefix):
                items.append(about)
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}, {}

    def upload(self, body):
        uploads, kind = self.server.uploads, self.query.get("uploadType")
        if kind == "media":
            return self.store(self.query["name"], body)
        if kind == "multipart":
            boundary = self.headers.get_boundary().encode()
            _, about, data, _ = re.split(rb"\r?\n--" + re.escape(boundary), b"\n" + body)
            about, data = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in (about, data))
            return self.store(json.loads(about)["name"], data)
        if kind == "resumable":
            uploads.append((json.loads(body)["name"], bytearray()))
            place = f"http://{self.headers['Host']}/upload/storage/v1/b/bucket/o?upload_id={len(uploads) - 1}"
            return 200, b"", {"Location": place}
        name, data = uploads[int(self.query["upload_id"])]
        data += body
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        return self.store(name, bytes(data))

    def store(self, name, data):
        if refusal := self.unmet(name):
            return refusal
        about = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(data))}
        about |= {"generation": str(next(self.server.generations)), "updated": "2020-01-01T00:00:00.000Z"}
        about |= {"md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode()}
        self.server.objects[name] = about, data
        return 200, about, {}


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads, self.generations, self.lock = {}, [], itertools.count(1), threading.Lock()

    def handle_error(self, *details):
        if not isinstance(sys.exception(), ConnectionError):  # Clients give up requests, or are killed.
            super().handle_error(*details)
