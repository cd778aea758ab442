"""The part of Cloud Storage's JSON API that gcsfs and TensorStore use, served on 127.0.0.1."""

import contextlib
import http.server
import json
import re
import sys
import threading
import urllib.parse
import uuid

from tests.bucket.storage import Refusal

NAME = "bucket"
_TIME = "2026-01-01T00:00:00.000Z"
_OBJECT = rf"/storage/v1/b/{NAME}/o/([^/]+)"
_ROUTES = [
    ("GET", rf"/storage/v1/b/{NAME}/?", "describe_bucket"),
    ("GET", rf"/storage/v1/b/{NAME}/o/?", "list_objects"),
    ("GET", rf"(?:/download)?{_OBJECT}", "get_object"),
    ("DELETE", _OBJECT, "delete_object"),
    ("POST", rf"{_OBJECT}/(?:copyTo|rewriteTo)/b/{NAME}/o/([^/]+)", "copy_object"),
    ("POST", rf"{_OBJECT}/moveTo/o/([^/]+)", "move_object"),
    ("POST", rf"{_OBJECT}/compose", "compose_object"),
    ("POST", rf"/upload/storage/v1/b/{NAME}/o", "start_upload"),
    ("POST|PUT", r"/uploads/(\w+)", "continue_upload"),
]


class _Handler(http.server.BaseHTTPRequestHandler):
    """Each route returns a status, a body (bytes or JSON) and a dict of headers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        self.bucket, url = self.server.bucket, urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        length = int(self.headers["Content-Length"] or 0)
        self.body = self.rfile.read(length)
        if len(self.body) < length:  # The client was killed while it was sending.
            return
        try:
            with self.bucket.lock:
                status, body, headers = self._route(url.path)
        except Refusal as refusal:
            status, headers = refusal.status, {}
            body = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers["Content-Type"] = "application/json"
        self.send_response(status)
        for header, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *_):
        """Requests are recorded in the bucket instead of printed."""

    def _route(self, path):
        if self.server.refusing:
            raise Refusal(403)
        for methods, pattern, route in _ROUTES:
            if self.command in methods.split("|") and (match := re.fullmatch(pattern, path)):
                return getattr(self, route)(*map(urllib.parse.unquote, match.groups()))
        raise Refusal(404)

    def _admit(self, operation, name):
        self.bucket.admit(operation, name)
        current = self.bucket.blobs[name].generation if name in self.bucket else 0
        if int(self.query.get("ifGenerationMatch", current)) != current:
            raise Refusal(412)

    def _blob(self, name):
        if name not in self.bucket:
            raise Refusal(404)
        return self.bucket.blobs[name]

    def _resource(self, name):
        blob = self._blob(name)
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "generation": str(blob.generation),
            "size": str(len(blob.data)),
            "md5Hash": blob.md5,
            "timeCreated": _TIME,
            "updated": _TIME,
        }

    def _store(self, operation, name, data):
        self._admit(operation, name)
        self.bucket[name] = data
        if operation == "upload":
            self.bucket.uploaded[name] += len(data)
        return 200, self._resource(name), {}

    def describe_bucket(self):
        return 200, {"kind": "storage#bucket", "name": NAME}, {}

    def list_objects(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        self.bucket.admit("list", prefix)
        start, end = self.query.get("startOffset", ""), self.query.get("endOffset")
        is_folder = {}
        for rest in self.bucket.contents(prefix):
            if start <= prefix + rest and (end is None or prefix + rest < end):
                head, found, _ = rest.partition(delimiter) if delimiter else (rest, "", "")
                is_folder[prefix + head + found] = bool(found)
        after = bytes.fromhex(self.query.get("pageToken", "")).decode()
        remaining = [name for name in sorted(is_folder) if name > after]
        page = remaining[: min(int(self.query.get("maxResults", 1000)), self.bucket.page_size)]
        listing = {
            "kind": "storage#objects",
            "items": [self._resource(name) for name in page if not is_folder[name]],
            "prefixes": [name for name in page if is_folder[name]],
            "nextPageToken": len(page) < len(remaining) and page[-1].encode().hex(),
        }
        return 200, {field: value for field, value in listing.items() if value}, {}

    def get_object(self, name):
        wants_data = self.query.get("alt") == "media"
        self._admit("read" if wants_data else "stat", name)
        blob = self._blob(name)
        if int(self.query.get("generation", blob.generation)) != blob.generation:
            raise Refusal(404)
        if self.query.get("ifGenerationNotMatch") == str(blob.generation):
            return 304, b"", {}
        if not wants_data:
            return 200, self._resource(name), {}
        status, data, headers = 200, blob.data, {"x-goog-generation": blob.generation}
        if self.headers["Range"]:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            wanted = slice(int(first), int(last or len(data)) + 1) if first else None
            start, stop, _ = (wanted or slice(-int(last), None)).indices(len(data))
            if start >= stop:
                raise Refusal(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            status, data = 206, data[start:stop]
        self.bucket.downloaded[name] += len(data)
        return status, data, headers

    def delete_object(self, name):
        self._admit("delete", name)
        self._blob(name)
        del self.bucket[name]
        return 204, b"", {}

    def copy_object(self, source, target):
        _, resource, _ = self._store("copy", target, self._blob(source).data)
        is_rewrite = "/rewriteTo/" in self.path
        return 200, {"done": True, "resource": resource} if is_rewrite else resource, {}

    def move_object(self, source, target):
        answer = self.copy_object(source, target)
        del self.bucket[source]
        return answer

    def compose_object(self, target):
        sources = json.loads(self.body)["sourceObjects"]
        if len(sources) > 32:
            raise Refusal(400)
        return self._store("compose", target, b"".join(self._blob(s["name"]).data for s in sources))

    def start_upload(self):
        if self.query["uploadType"] == "media":
            return self._store("upload", self.query["name"], self.body)
        if self.query["uploadType"] == "multipart":
            delimiter = f"\n--{self.headers.get_boundary()}".encode()
            parts = (b"\n" + self.body).split(delimiter)[1:-1]
            metadata, data = (part.split(b"\n\n", 1)[1] for part in parts)
            return self._store("upload", json.loads(metadata)["name"], data)
        upload = uuid.uuid4().hex
        name = self.query.get("name") or json.loads(self.body)["name"]
        self.server.uploads[upload] = name, self.query, bytearray()
        return 200, b"", {"Location": f"http://{self.server.address}/uploads/{upload}"}

    def continue_upload(self, upload):
        """The object appears, and its preconditions are checked, only with the last chunk."""
        name, self.query, received = self.server.uploads[upload]
        span, total = self.headers["Content-Range"].removeprefix("bytes ").split("/")
        if span != "*":
            received[int(span.split("-")[0]) :] = self.body
        if total == "*":
            return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
        answer = self._store("upload", name, bytes(received))
        del self.server.uploads[upload]
        return answer


class Server(http.server.ThreadingHTTPServer):
    """Serves `bucket` as gs://bucket on a free port. While `refusing`, every request gets 403."""

    request_queue_size = 128

    def __init__(self, bucket):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bucket, self.uploads, self.refusing = bucket, {}, False
        self.address = f"127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        # Killed clients, and TensorStore when it cancels a read, close their connections.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


@contextlib.contextmanager
def serving(bucket):
    with Server(bucket) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
