"""Destinations that fsspec reaches: buckets, and folders."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from fsspec.core import url_to_fs

from regraft.core.errors import UsageError
from regraft.core.storage import drop_from_cache, replace_file, sync
from regraft.data.progress import megabytes_of
from regraft.stages.destinations.store import Store, Stored


class FsspecStore(Store):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        try:
            self._files, self._top = url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UsageError(f"{url}: {str(error).rstrip('.')}. S3 needs regraft's extra `s3`, GCS `gcs`.") from None

    def entries(self) -> list[str]:
        with suppress(FileNotFoundError):
            paths = (path.rstrip("/") for path in self._files.ls(self._top, detail=False))
            return [path.rpartition("/")[2] for path in paths if path != self._top]
        return []

    def listing(self, folder: str) -> dict[str, Stored]:
        prefix = f"{self._path(folder).rstrip('/')}/"
        found = self._files.find(prefix, detail=True).items()
        return {
            path.removeprefix(prefix): Stored(about["size"], str(about.get("ETag") or about.get("etag") or ""))
            for path, about in found
            if path.startswith(prefix) and not path.endswith("/")
        }

    def read(self, name: str, start: int, stop: int) -> bytes:
        return bytes(self._files.cat_file(self._path(name), start=start, end=stop))

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return int(self._files.size(self._path(name)))
        return None

    def change(self, put: Mapping[str, Path | bytes], remove: Collection[str] = ()) -> None:
        for name in remove:
            self._remove(self._path(name))
        for name, content in put.items():
            self._put(self._path(name), content)

    def _path(self, name: str) -> str:
        return f"{self._top}/{name}"

    def _put(self, path: str, content: Path | bytes) -> None:
        if not self._files.async_impl:  # On an object store, makedirs would create a mistyped bucket.
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        if isinstance(content, bytes):
            self._files.pipe_file(path, content)
        else:
            from fsspec import Callback

            count, callback = megabytes_of(f"sending {content}", content.stat().st_size), Callback()
            callback.relative_update = count
            self._files.put_file(str(content), path, callback=callback)

    def _remove(self, path: str) -> None:
        self._files.rm_file(path)


class FolderStore(FsspecStore):
    """A folder on a mounted disk.

    It syncs what it writes and evicts it from the cache, so that a read-back is a real one.
    """

    def _put(self, path: str, content: Path | bytes) -> None:
        target = Path(path)
        new_folders = [folder for folder in target.parents if not folder.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            replace_file(target, content)
        else:
            shutil.copyfile(content, target)
        drop_from_cache(target)
        for changed in (target, *new_folders):
            sync(changed.parent)

    def _remove(self, path: str) -> None:
        Path(path).unlink()
        with suppress(OSError):
            for folder in Path(path).relative_to(self._top).parents[:-1]:
                Path(self._top, folder).rmdir()
