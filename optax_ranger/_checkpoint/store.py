"""Writing and reading arrays. This is the one module that imports Orbax, and it does so late."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from optax_ranger._checkpoint import manifest
from optax_ranger._checkpoint.errors import CheckpointDamaged, CheckpointError
from optax_ranger._checkpoint.folder import MARK, STATE_ITEM, Folder
from optax_ranger._checkpoint.manifest import Manifest
from optax_ranger._state import layout

# TensorStore and XLA report everything as ValueError or RuntimeError, with a code in the text.
_NOT_DAMAGE = (
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "RESOURCE_EXHAUSTED",
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "Permission denied",
    "Too many open files",
)


def _orbax() -> Any:
    import orbax.checkpoint

    return orbax.checkpoint


def _stored_path(key: str) -> tuple[str, ...]:
    return tuple(key.split("/")) if key else ("%root",)


def _tree(values: dict[str, Any]) -> Any:
    return layout.nest((_stored_path(key), value) for key, value in values.items())


def _failed(target: Any, error: BaseException) -> CheckpointError:
    cause = list(_causes(error))[-1]
    return CheckpointError(
        f"Could not write {target}: {type(cause).__name__}: {str(cause).split(' [')[0]}\n"
        "The earlier checkpoints are whole. Mend the cause and start again."
    )


def write(
    folder: Folder, fields: Manifest, arrays: dict[str, Any], then: Callable[[], None]
) -> concurrent.futures.Future[None]:
    """Copies `arrays` to the host, and writes them in the background. `then` runs after that."""
    ocp = _orbax()
    target = folder / fields["step"]
    items = {manifest.ITEM: ocp.args.JsonSave(manifest.seal(fields))}
    if arrays:
        items[STATE_ITEM] = ocp.args.PyTreeSave(_tree(arrays))
    # Made in the background, a folder that cannot be made shows only as a long time-out.
    options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
    checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
    try:
        checkpointer.save(
            target, args=ocp.args.Composite(**items), custom_metadata={MARK: manifest.FORMAT}
        )
    except (OSError, ValueError) as error:
        raise _failed(target, error) from error

    def finish() -> None:
        try:
            checkpointer.close()
            if jax.process_index() == 0:
                folder.make_durable(fields["step"])
                then()
        except Exception as error:
            raise _failed(target, error) from error

    executor = concurrent.futures.ThreadPoolExecutor(1, "optax_ranger_save")
    future = executor.submit(finish)
    executor.shutdown(wait=False)
    return future


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_damage(error: Exception) -> bool:
    missing = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
    return not any(
        isinstance(cause, MemoryError)
        or (isinstance(cause, OSError) and cause.errno and not isinstance(cause, missing))
        or isinstance(cause, PermissionError | TimeoutError | ConnectionError)
        or any(code in str(cause) for code in _NOT_DAMAGE)
        for cause in _causes(error)
    )


def _reader(failures: list[Exception]) -> Any:
    """Orbax's handler, made to finish every read and to put what fails in `failures`.

    Left alone, it closes its event loop at the first failure, and each read that is still under
    way then prints a traceback. The handler has no barrier, which would hang the other processes.
    """
    ocp = _orbax()

    def patient(base: Any) -> Any:
        class Patient(base):
            async def deserialize(self, infos: Any, args: Any) -> list[Any]:
                async def one(info: Any, arg: Any) -> Any:
                    try:
                        return (await base.deserialize(self, [info], [arg]))[0]
                    except Exception as error:
                        failures.append(error)
                        return np.zeros(())

                return await asyncio.gather(*map(one, infos, args))

        return Patient()

    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, patient(ocp.type_handlers.NumpyHandler)),
        (jax.Array, patient(ocp.type_handlers.ArrayHandler)),
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def read(checkpoint: Any, shardings: dict[str, Any]) -> dict[str, Any]:
    """The arrays named in `shardings`: on that sharding, or in NumPy where it is None."""
    if not shardings:
        return {}
    ocp = _orbax()
    how = _tree(
        {
            key: ocp.RestoreArgs(restore_type=np.ndarray)
            if sharding is None
            else ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
            for key, sharding in shardings.items()
        }
    )
    wanted = _tree(dict.fromkeys(shardings, 0))
    args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
    try:
        failures: list[Exception] = []
        tree = _reader(failures).restore(checkpoint / STATE_ITEM, args=args)
        if failures:
            raise min(failures, key=_is_damage)
        arrays = {}
        for key in shardings:
            node = tree
            for name in _stored_path(key):
                node = node[name]
            if not isinstance(node, jax.Array | np.ndarray | np.generic):
                raise KeyError(f"{layout.show(key)} is missing")
            arrays[key] = node if isinstance(node, jax.Array) else np.asarray(node)
        return arrays
    except Exception as error:
        if not _is_damage(error):
            raise
        cause = list(_causes(error))[-1]
        reason = " ".join(str(cause).split())[:200]
        raise CheckpointDamaged(
            f"{checkpoint} is damaged: it cannot be read ({type(cause).__name__}: {reason})."
        ) from error
