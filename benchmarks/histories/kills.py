"""What SIGKILL would leave on disk, without ending this process.

The folder is copied just before a chosen file operation, in whichever thread makes it, while the
other threads' operations wait. When the run has been wound up, the copy replaces the folder.
"""

import contextlib
import os
import shutil
import threading
from unittest import mock

OPERATIONS = ("rename", "mkdir", "fsync", "unlink", "replace", "truncate")


class Kill:
    """Strikes before the `nth` call of `os.<operation>`."""

    def __init__(self, folder, operation, nth):
        self._folder, self._copy = folder, folder.with_name("at the kill")
        self._operation, self._left = operation, nth
        self._lock = threading.RLock()
        self.has_struck = False

    def strike(self):
        with self._lock:
            if not self.has_struck:
                self.has_struck = True
                self._copy.mkdir()
                # TensorStore's threads go on, and may rename files inside an unfinished save.
                with contextlib.suppress(FileNotFoundError, shutil.Error):
                    shutil.copytree(self._folder, self._copy, dirs_exist_ok=True)

    def _watched(self, name):
        original = getattr(os, name)

        def operation(*arguments, **keywords):
            with self._lock:
                self._left -= name == self._operation
                if self._left == 0:
                    self.strike()
                return original(*arguments, **keywords)

        return operation

    @contextlib.contextmanager
    def armed(self):
        try:
            with mock.patch.multiple(os, **{name: self._watched(name) for name in OPERATIONS}):
                yield
        finally:
            if self.has_struck:
                shutil.rmtree(self._folder, ignore_errors=True)
                self._copy.rename(self._folder)
