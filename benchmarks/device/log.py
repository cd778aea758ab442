"""The file of results."""

import json
from pathlib import Path


class Log:
    """Appends each result to a file as one line of JSON, and prints it."""

    def __init__(self, path):
        self._path = Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def __call__(self, kind, quiet=False, **figures):
        line = json.dumps({"kind": kind, **figures})
        with self._path.open("a") as file:
            print(line, file=file)
        if not quiet:
            print(line, flush=True)
