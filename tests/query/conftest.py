from tests.cli.conftest import each_storage, storage

__all__ = ["each_storage", "storage"]
