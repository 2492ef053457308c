"""Files for data, job folders, outputs and models: on a disk, in a bucket or on the hub."""

from paxml_moe.storage.paths import Path, locate
from paxml_moe.storage.retries import StorageError

__all__ = ['Path', 'StorageError', 'locate']
