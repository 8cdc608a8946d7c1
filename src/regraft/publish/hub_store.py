"""A model repository on the Hugging Face hub. Each change is one commit."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status, http_backoff

from regraft.errors import InputError
from regraft.publish.store import Store, Stored

_READ_SECONDS = 120


class HubStore(Store):
    def __init__(self, url: str, repository: str) -> None:
        super().__init__(url)
        self._api, self._repository = HfApi(), repository
        disable_progress_bars()

    def create(self, private: bool) -> None:
        """Creating leaves a repository that exists as it is, so its visibility is looked up."""
        self._api.create_repo(self._repository, private=private, exist_ok=True)
        if private and not self._api.model_info(self._repository).private:
            raise InputError(f"{self.url}: is public. Make it private on the hub, or set publish.private: false.")

    def prove_writable(self) -> None:
        self._api.auth_check(self._repository, write=True)

    def entries(self) -> list[str]:
        return [each.path for each in self._api.list_repo_tree(self._repository)]

    def listing(self, folder: str) -> dict[str, Stored]:
        with suppress(errors.EntryNotFoundError):
            return {
                each.path.removeprefix(f"{folder}/"): Stored(each.size, each.blob_id)
                for each in self._api.list_repo_tree(self._repository, folder or None, recursive=True)
                if isinstance(each, RepoFile)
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
        return next((each.size for each in found if isinstance(each, RepoFile)), None)

    def change(self, put: Mapping[str, Path | bytes], remove: Collection[str] = ()) -> None:
        """The hub keeps large files that arrived before an interruption, and does not ask for them again."""
        operations: list[Any] = [
            *map(CommitOperationDelete, remove),
            *(CommitOperationAdd(*each) for each in put.items()),
        ]
        if operations:
            self._api.create_commit(self._repository, operations, commit_message="Publish with regraft")
