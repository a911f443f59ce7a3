"""What `checkpoint.save` returns."""

from collections.abc import Callable


class SaveHandle:
    """A checkpoint that is being written behind the training loop."""

    def __init__(self, uuid: str, wait: Callable[[], None]) -> None:
        self._uuid = uuid
        self._wait = wait

    @property
    def uuid(self) -> str:
        """The checkpoint's id, the same on every rank. It can be restored once it is committed."""
        return self._uuid

    def wait(self) -> None:
        """Block until the checkpoint is committed. Raises if it could not be."""
        self._wait()

    def __repr__(self) -> str:
        return f"SaveHandle(uuid={self._uuid!r})"
