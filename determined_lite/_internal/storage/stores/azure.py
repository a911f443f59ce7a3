"""An ObjectStore on Azure Blob Storage."""

import contextlib
import importlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import requests
import requests.adapters

from determined_lite import errors
from determined_lite._internal.storage import parallel
from determined_lite._internal.storage.store import PartedUpload, Pieces, StoredObject
from determined_lite._internal.storage.stores.bucket import (
    CONNECT_TIMEOUT,
    READ_TIMEOUT,
    BucketStore,
    Failure,
    Page,
    failure_for_status,
)
from determined_lite._internal.util.extras import missing_extra

try:
    import azure.core.exceptions as azure_errors
    from azure.storage.blob import BlobBlock, BlobPrefix, ContainerClient
except ImportError as error:
    raise missing_extra("Azure storage", "azure") from error

_BROKEN_CONNECTION = (
    azure_errors.ServiceRequestError,
    azure_errors.ServiceResponseError,
    azure_errors.IncompleteReadError,
    requests.ConnectionError,
    ConnectionError,
    TimeoutError,
)
# An account with a hierarchical namespace has real folders. It lists them as blobs with this metadata.
_FOLDER_MARK = "hdi_isfolder"
# A folder that is in use again, or that the account keeps, holds no data of ours.
_FOLDER_STAYS = ("DirectoryIsNotEmpty", "InvalidUri", "OperationNotSupportedOnDirectory")


def _is_folder(blob: Any) -> bool:
    return any(key.lower() == _FOLDER_MARK and text == "true" for key, text in (blob.metadata or {}).items())


def _listed_name(blob: Any) -> str:
    """A folder's name ends with a slash, as on the other stores."""
    return f"{blob.name.rstrip('/')}/" if _is_folder(blob) else str(blob.name)


def _code_of(error: Exception) -> object:
    return getattr(error, "error_code", None)


def _default_credential() -> Any:
    if secret := os.environ.get("AZURE_STORAGE_KEY") or os.environ.get("AZURE_STORAGE_SAS_TOKEN"):
        return secret
    with contextlib.suppress(ImportError):
        return importlib.import_module("azure.identity").DefaultAzureCredential()
    return None


class AzureStore(BucketStore[ContainerClient]):
    scheme = "az"

    def __init__(
        self,
        container: str,
        connection_string: str | None = None,
        account_url: str | None = None,
        credential: str | None = None,
        temp_dir: str | None = None,
    ) -> None:
        """`container` may go on with a prefix. Without an account, the environment gives one."""
        container, _, prefix = container.partition("/")
        super().__init__(container, prefix, temp_dir)
        if connection_string and (account_url or credential):
            raise ValueError(
                "Azure storage takes connection_string, or account_url with credential: not both."
            )
        self._connection_string = connection_string
        self._account_url = account_url
        self._credential = credential
        self.connection  # noqa: B018

    @property
    def client(self) -> ContainerClient:
        return self.connection

    @property
    def config(self) -> dict[str, str | None]:
        return {
            "type": "azure",
            "container": self.url.removeprefix("az://"),
            "connection_string": self._connection_string,
            "account_url": self._account_url,
            "credential": self._credential,
        }

    def _connect(self, refused: ContainerClient | None) -> ContainerClient:
        connection_string, account_url = self._connection_string, self._account_url
        if not connection_string and not account_url:
            connection_string = os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
            if account := os.environ.get("AZURE_STORAGE_ACCOUNT"):
                account_url = f"https://{account}.blob.core.windows.net"
        if not connection_string and not account_url:
            raise ValueError(
                f"{self.url} needs an account: set AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_ACCOUNT, "
                "or give connection_string or account_url in a config."
            )
        session = requests.Session()
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
        options: dict[str, Any] = {
            "session": session,
            "retry_total": 0,
            "connection_timeout": CONNECT_TIMEOUT,
            "read_timeout": READ_TIMEOUT,
            "connection_data_block_size": 1 << 20,
        }
        try:
            if connection_string:
                return ContainerClient.from_connection_string(connection_string, self.bucket, **options)
            credential = self._credential or (None if "sig=" in str(account_url) else _default_credential())
            return ContainerClient(str(account_url), self.bucket, credential, **options)
        except (ValueError, KeyError):
            # The library's message can quote the secret.
            setting = "connection string" if connection_string else "account URL or credential"
            raise ValueError(f"The {setting} for {self.url} is malformed. Copy it again, whole.") from None

    def _classify(self, error: Exception) -> Failure:
        damaged_on_the_way = isinstance(error, azure_errors.AzureError) and "MD5" in str(error)
        if (
            isinstance(error, _BROKEN_CONNECTION)
            or damaged_on_the_way
            or _code_of(error) == "ConditionNotMet"
        ):
            return Failure.TRANSIENT
        if _code_of(error) in ("BlobNotFound", "ContainerNotFound"):
            return Failure.NO_OBJECT if _code_of(error) == "BlobNotFound" else Failure.NO_BUCKET
        if isinstance(error, azure_errors.ClientAuthenticationError):
            return Failure.DENIED
        return failure_for_status(getattr(error, "status_code", None) or 0)

    def _is_answer(self, error: Exception) -> bool:
        return bool(getattr(error, "status_code", None))

    def name_of(self, key: str) -> str:
        if "\\" in key:
            raise errors.StorageError(
                f"{key!r} cannot be on Azure, which makes a backslash a '/'. Rename it."
            )
        return super().name_of(key)

    def _put(self, connection: ContainerClient, name: str, pieces: Pieces, only_if_absent: bool) -> bool:
        metadata = {_FOLDER_MARK: "true"} if name.endswith("/") else None
        try:
            connection.upload_blob(
                name, b"".join(pieces), metadata=metadata, overwrite=not only_if_absent, validate_content=True
            )
        except azure_errors.ResourceExistsError as error:
            if _code_of(error) != "BlobAlreadyExists":
                raise
            return False
        return True

    def _get(self, connection: ContainerClient, name: str, start: int, end: int | None) -> bytes:
        whole = start == 0 and end is None
        try:
            download = connection.download_blob(
                name, None if whole else start, None if end is None else end - start
            )
            return bytes(download.readall())
        except azure_errors.HttpResponseError as error:
            if error.status_code == 416:
                return b""
            raise

    def _list(
        self,
        connection: ContainerClient,
        prefix: str,
        shallow: bool,
        token: str | None,
        unfinished: bool = False,
    ) -> Page:
        details = ["metadata", "uncommittedblobs"] if unfinished else ["metadata"]
        listing: Any = connection.walk_blobs(prefix) if shallow else connection.list_blobs(prefix, details)
        pages = listing.by_page(token)
        items = [*next(pages, ())]
        blobs = {_listed_name(item): item for item in items if not isinstance(item, BlobPrefix)}
        return Page(
            [StoredObject(name, blob.size) for name, blob in blobs.items()],
            [item.name for item in items if isinstance(item, BlobPrefix)],
            pages.continuation_token,
            {name: blob.etag for name, blob in blobs.items()},
        )

    def _delete(self, connection: ContainerClient, name: str) -> None:
        try:
            if name.endswith("/") and self._is_real_folder(connection, name[:-1]):
                connection.delete_blob(name[:-1])
            else:
                connection.delete_blob(name, delete_snapshots="include")
        except azure_errors.HttpResponseError as error:
            if not name.endswith("/") or _code_of(error) not in _FOLDER_STAYS:
                raise

    def _is_real_folder(self, connection: ContainerClient, name: str) -> bool:
        try:
            return _is_folder(connection.get_blob_client(name).get_blob_properties())
        except azure_errors.ResourceNotFoundError:
            return False

    def delete_names(self, names: Sequence[str]) -> None:
        """Delete folders last and deepest first, because a real folder must be empty."""
        super().delete_names([name for name in names if not name.endswith("/")])
        folders = sorted((name for name in names if name.endswith("/")), key=lambda name: -name.count("/"))
        for _, level in itertools.groupby(folders, key=lambda name: name.count("/")):
            super().delete_names([*level])

    def delete_tree(self, prefix: str) -> None:
        folder = f"{self.name_of(prefix)}/"
        self.delete_names([*{folder, *self._names_with_unfinished(folder)}])

    def _names_with_unfinished(self, folder: str) -> Iterator[str]:
        for page in self.pages_from(folder, lambda link, token: self._list(link, folder, False, token, True)):
            yield from (item.key for item in page.objects)

    def begin_upload(self, key: str) -> PartedUpload:
        return _Blocks(self, self.name_of(key))

    def copy(self, source: str, target: str) -> None:
        origin, name = self.name_of(source), self.name_of(target)

        def start(connection: ContainerClient) -> object:
            blob = connection.get_blob_client(origin)
            # A failed copy does not say whether its source is missing.
            blob.get_blob_properties()
            return connection.get_blob_client(name).start_copy_from_url(blob.url)["copy_status"]

        status = self.call("copy", origin, start)
        while status == "pending" and parallel.pause(0.5):
            status = self.call(
                "copy", origin, lambda c: c.get_blob_client(name).get_blob_properties().copy.status
            )
        if status != "success":
            raise errors.StorageError(f"Cannot copy {self.url}/{source}: Azure reports it as {status}.")


class _Blocks(PartedUpload):
    def __init__(self, store: AzureStore, name: str) -> None:
        self._store = store
        self._name = name
        self._nonce = os.urandom(8).hex()

    def _id(self, index: int) -> str:
        return f"{self._nonce}-{index:05}"

    def put_part(self, index: int, pieces: Pieces) -> None:
        data = b"".join(pieces)

        def stage(connection: ContainerClient) -> None:
            connection.get_blob_client(self._name).stage_block(self._id(index), data, validate_content=True)

        self._store.call("write", self._name, stage)

    def complete(self, count: int) -> None:
        blocks = [BlobBlock(self._id(index)) for index in range(count)]
        self._store.call(
            "write", self._name, lambda c: c.get_blob_client(self._name).commit_block_list(blocks)
        )

    def abort(self) -> None:
        """Azure has no call for this. It drops uncommitted blocks after a week, and `delete_tree` at once."""
