"""One run at a time in a local folder.

The locks are the kernel's, and end with the process. One is on the folder itself, which needs no
right to write. The other is on a file, since NFS keeps a folder's lock to one host.
"""

import contextlib
import errno
import os
import weakref

from optax_ranger._checkpoint.errors import CheckpointError
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._checkpoint.notes import warn

_FILE = ".optax_ranger_lock"
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)

_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Held from `acquire` until `release`, or until this object is collected."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._closers: list[weakref.finalize[[int], Lock]] = []
        self._made_file = False

    def _lock(self, path: os.PathLike[str], flags: int) -> None:
        import fcntl

        descriptor = os.open(path, flags, 0o666)
        self._closers.append(weakref.finalize(self, os.close, descriptor))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise CheckpointError(
                f"{self._folder} is in use by another Run. Stop that one, or use another folder."
            ) from None

    def acquire(self) -> None:
        """Takes the lock, or raises if another run has it."""
        if not self._folder.is_local or os.name != "posix":
            return
        _held.add(self)
        with contextlib.suppress(OSError):  # If the file cannot be locked either, that is told.
            self._lock(self._folder.path, os.O_RDONLY)
        try:
            is_new = not os.path.lexists(self._folder / _FILE)
            self._lock(self._folder / _FILE, os.O_RDWR | os.O_CREAT)
            self._made_file = is_new
        except OSError as error:
            if error.errno not in _READ_ONLY:
                warn(f"{self._folder} cannot be locked ({error}): let no other run use it.")

    def release(self, leave_no_trace: bool = False) -> None:
        """Lets the next run in. A run that was refused leaves the folder as it found it."""
        if leave_no_trace and self._made_file:
            (self._folder / _FILE).unlink(missing_ok=True)
        while self._closers:
            self._closers.pop()()


def _drop_inherited() -> None:
    # A data loader's forked worker may outlive a killed run, and must not keep its lock.
    for lock in list(_held):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)
