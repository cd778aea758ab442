"""The contents of a mock Cloud Storage bucket, and the faults that a test injects into it."""

import base64
import collections
import dataclasses
import functools
import hashlib
import itertools
import re
import threading

WRITES = ("upload", "copy", "compose", "delete")
_folder_numbers = itertools.count(1)


class Refusal(Exception):
    """Raised to answer a request with an HTTP error status."""

    def __init__(self, status):
        self.status = status


@dataclasses.dataclass(frozen=True)
class Blob:
    data: bytes
    generation: int

    @functools.cached_property
    def md5(self):
        return base64.b64encode(hashlib.md5(self.data).digest()).decode()


@dataclasses.dataclass
class Fault:
    """An action that runs before some of the requests that match."""

    action: object
    operations: tuple
    pattern: str
    nth: int
    times: float
    seen: int = 0

    @property
    def fired(self):
        return self.seen >= self.nth

    def consider(self, operation, name):
        if operation in self.operations and re.search(self.pattern, name):
            self.seen += 1
            if self.nth <= self.seen < self.nth + self.times:
                self.action()


class Bucket:
    """A mapping from object names to bytes. Tests read and change it directly.

    Attributes:
        uploaded: The number of bytes that clients have sent, by object name.
        downloaded: The number of bytes that clients have received, by object name.
        requests: Every `(operation, name)` so far. The operations are those in `WRITES`, and
            "read", "stat" and "list".
        page_size: The most entries in one page of a listing.
        directory_markers: Whether each new object also gets an empty `folder/` object for each
            of its parents, as TensorFlow, gcsfuse and the web console create them.
    """

    def __init__(self):
        self.lock = threading.RLock()
        self._generations = itertools.count(1)
        self.reset()

    def reset(self):
        with self.lock:
            self.blobs, self.faults, self.requests = {}, [], []
            self.uploaded, self.downloaded = collections.Counter(), collections.Counter()
            self.page_size, self.directory_markers = 1000, False

    def __getitem__(self, name):
        return self.blobs[name].data

    def __setitem__(self, name, data):
        with self.lock:
            self.blobs[name] = Blob(data, next(self._generations))
            for slash in re.finditer("/", name) if self.directory_markers else ():
                self.blobs.setdefault(name[: slash.end()], Blob(b"", next(self._generations)))

    def __delitem__(self, name):
        with self.lock:
            del self.blobs[name]

    def __contains__(self, name):
        return name in self.blobs

    def contents(self, prefix=""):
        """A copy of the objects under `prefix`, by the rest of their names, in order."""
        with self.lock:
            names = sorted(name for name in self.blobs if name.startswith(prefix))
            return {name.removeprefix(prefix): self[name] for name in names}

    def fill(self, prefix, contents):
        """Stores what `contents` returned under another prefix."""
        for name, data in contents.items():
            self[prefix + name] = data

    def before(self, operations, pattern, action, *, nth=1, times=1):
        """Calls `action()` before the `nth` request whose object name has a match of `pattern`.

        The action also runs before later matches, `times` times in all. No other request is
        served meanwhile. It can raise `Refusal`, and the request then has no effect.
        """
        operations = (operations,) if isinstance(operations, str) else operations
        self.faults.append(Fault(action, operations, pattern, nth, times))
        return self.faults[-1]

    def fail(self, operations, pattern, *, status=403, nth=1, times=1):
        """Answers the matching requests with an error. Clients retry 429 and 5xx, but not 403."""

        def refuse():
            raise Refusal(status)

        return self.before(operations, pattern, refuse, nth=nth, times=times)

    def admit(self, operation, name):
        """Records a request and runs the faults that it triggers."""
        self.requests.append((operation, name))
        for fault in list(self.faults):
            fault.consider(operation, name)


class Folder:
    """A new folder in `bucket`, seen from the server's side."""

    def __init__(self, bucket, contents=None):
        self.bucket, self.prefix = bucket, f"runs/my run-{next(_folder_numbers)}/"
        self.url = f"gs://bucket/{self.prefix[:-1]}"
        bucket.fill(self.prefix, contents or {})

    def contents(self):
        return self.bucket.contents(self.prefix)

    def entries(self):
        """The names directly in the folder, other than the history's."""
        names = {name.partition("/")[0] for name in self.contents()}
        return {name for name in names if name and not re.match(r"history\.|\.optax_ranger", name)}
