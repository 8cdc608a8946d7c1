"""The Hugging Face hub: a model repository, where each change is one commit, or a bucket."""

import logging
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, errors, hf_hub_url
from huggingface_hub.utils import (
    build_hf_headers,
    disable_progress_bars,
    hf_raise_for_status,
    http_backoff,
    parse_ratelimit_headers,
)

from regraft.core.errors import InputError
from regraft.stages.destinations.file_stores import FsspecStore
from regraft.stages.destinations.store import Store, Stored

_READ_SECONDS, _ASK_AGAIN_SECONDS, _LONGEST_LIMIT_SECONDS = 120, 120, 2 * 3600
_MESSAGE = "Publish with regraft"
_OVER_QUOTA = re.compile(r"[\w ]*storage (limit|space|quota|patterns)[\w ]*", re.IGNORECASE)

log = logging.getLogger(__name__)


class HubStore(Store):
    def __init__(self, url: str, repository: str) -> None:
        super().__init__(url)
        self._api, self._repository = HfApi(), repository
        disable_progress_bars()

    def create(self, private: bool) -> None:
        """Creates the hub repository if it does not exist. Raises if it must be private, and exists as a public one."""
        self._api.create_repo(self._repository, private=private, exist_ok=True)
        if private and not self._api.model_info(self._repository).private:
            raise InputError(f"{self.url}: is public. Make it private on the hub, or set publish.private: false.")

    def prove_writable(self) -> None:
        self._api.auth_check(self._repository, write=True)

    def entries(self) -> list[str]:
        return [entry.path for entry in self._api.list_repo_tree(self._repository)]

    def listing(self, folder: str) -> dict[str, Stored]:
        with suppress(errors.EntryNotFoundError):
            return {
                entry.path.removeprefix(f"{folder}/"): Stored(entry.size, entry.blob_id)
                for entry in self._api.list_repo_tree(self._repository, folder or None, recursive=True)
                if isinstance(entry, RepoFile)
            }
        return {}

    def read(self, name: str, start: int, stop: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        url = hf_hub_url(self._repository, name)
        response = http_backoff("GET", url, headers=headers, follow_redirects=True, timeout=_READ_SECONDS)
        hf_raise_for_status(response)
        return bytes(response.content if response.status_code == 206 else response.content[start:stop])

    def size(self, name: str) -> int | None:
        found = self._api.get_paths_info(self._repository, [name])
        return next((entry.size for entry in found if isinstance(entry, RepoFile)), None)

    def change(self, put: Mapping[str, Path | bytes], remove: Collection[str] = ()) -> None:
        """Uploads and removes files in one commit.

        The hub keeps large files that arrived before an interruption, and does not ask for them again.
        """
        operations: list[Any] = [
            *map(CommitOperationDelete, remove),
            *(CommitOperationAdd(*content) for content in put.items()),
        ]
        if operations:
            within_limits(
                self.url, partial(self._api.create_commit, self._repository, operations, commit_message=_MESSAGE)
            )


class BucketStore(FsspecStore):
    """A bucket on the hub. It does not upload through fsspec, which would first copy each file to a temporary one."""

    def create(self, private: bool) -> None:
        """Creates the bucket, always as a private one: it may be the backup of a run whose grafts are public."""
        api, bucket = HfApi(), "/".join(self.url.removeprefix("hf://buckets/").split("/")[:2])
        api.create_bucket(bucket, private=True, exist_ok=True)
        if private and not api.bucket_info(bucket).private:
            raise InputError(
                f"{self.url}: is public. Make it private on the hub; or, if it is not the backup, "
                "set publish.private: false."
            )

    def _put(self, path: str, content: Path | bytes) -> None:
        _, owner, bucket, name = path.split("/", 3)
        within_limits(self.url, partial(HfApi().batch_bucket_files, f"{owner}/{bucket}", add=[(content, name)]))
        self._files.invalidate_cache()


def within_limits(url: str, upload: Callable[[], object]) -> None:
    """Calls the hub, and waits and tries again after a rate limit. A full quota is a permanent error."""
    started = time.monotonic()
    for attempt in count():
        try:
            upload()
        except Exception as error:  # Xet's client has errors of its own, which quote the hub's.
            if quota := _OVER_QUOTA.search(str(error)):
                raise InputError(
                    f"{url}: the hub has no room for it ({quota[0].strip()}). Free some there, upgrade the plan, or "
                    "set publish.grafts: best or another destination; then run the command again."
                ) from None
            is_limited = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 429
            if not is_limited or time.monotonic() > started + _LONGEST_LIMIT_SECONDS:
                raise
            if attempt == 0:
                log.warning("%s: the hub's rate limit is reached, so the upload waits, for an hour or so at most", url)
            time.sleep(_seconds_to_wait(error))
        else:
            return


def _seconds_to_wait(error: Any) -> float:
    """Returns how long the hub asks to wait. For its limit on commits, it says that only roughly, and in words."""
    headers = error.response.headers
    if (window := parse_ratelimit_headers(headers)) and window.remaining == 0:
        return float(window.reset_in_seconds + 1)
    return int(after) + 1 if (after := headers.get("Retry-After", "")).isdecimal() else _ASK_AGAIN_SECONDS
