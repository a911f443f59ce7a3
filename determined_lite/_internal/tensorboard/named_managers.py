"""`TensorboardManager` under Determined's name and constructor for each kind of storage.

Arguments that follow a constructor's own go to `TensorboardManager`, from `base_path` on.
"""

import os
import pathlib
from typing import Any, cast

from determined_lite._internal.storage import locate
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.tensorboard.manager import TensorboardManager


class SharedFSTensorboardManager(TensorboardManager):
    """Stores TensorBoard files in a folder that every machine mounts."""

    def __init__(self, storage_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, _store=FilesystemStore(storage_path), **kwargs)
        self.storage_path = pathlib.Path(storage_path)


class DirectoryTensorboardManager(SharedFSTensorboardManager):
    """Stores TensorBoard files in the folder of a `directory` config."""


class _CloudTensorboardManager(TensorboardManager):
    def __init__(self, config: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, _store=locate.open_config(config, None), **kwargs)
        self._cloud = cast(Any, self._store)
        self.bucket: str = self._cloud.bucket
        self.prefix: str = self._cloud.prefix

    @property
    def client(self) -> Any:
        """The cloud library's client, through which the files are sent."""
        return self._cloud.client


class S3TensorboardManager(_CloudTensorboardManager):
    """Stores TensorBoard files on S3, or on a compatible server."""

    def __init__(
        self,
        bucket: str,
        access_key: str | None,
        secret_key: str | None,
        endpoint_url: str | None,
        prefix: str | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        access = {"access_key": access_key, "secret_key": secret_key, "endpoint_url": endpoint_url}
        super().__init__({"type": "s3", "bucket": bucket, "prefix": prefix, **access}, *args, **kwargs)


class GCSTensorboardManager(_CloudTensorboardManager):
    """Stores TensorBoard files on Google Cloud Storage."""

    def __init__(self, bucket: str, prefix: str | None, *args: Any, **kwargs: Any) -> None:
        super().__init__({"type": "gcs", "bucket": bucket, "prefix": prefix}, *args, **kwargs)


class AzureTensorboardManager(_CloudTensorboardManager):
    """Stores TensorBoard files in Azure Blob Storage."""

    def __init__(
        self,
        container: str,
        connection_string: str | None = None,
        account_url: str | None = None,
        credential: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        access = {
            "connection_string": connection_string,
            "account_url": account_url,
            "credential": credential,
        }
        super().__init__({"type": "azure", "container": container, **access}, *args, **kwargs)
        self.container = container
