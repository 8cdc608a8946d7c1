"""The `publish` section of a config."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from regraft.core import hub
from regraft.core.masking import may_hold_credentials
from regraft.core.settings import Arguments, LocalPath, Settings, absolute, as_text, words_without_secrets
from regraft.run.keeping import Stages

_HUB_REPOSITORY = re.compile(r"(?:hf://(?:models/)?|https://huggingface\.co/)(\w[\w.-]*/\w[\w.-]*)", re.ASCII)


def hub_repository(url: str) -> str | None:
    """Returns OWNER/NAME if the URL names a model repository on the hub."""
    found = _HUB_REPOSITORY.fullmatch(url)
    return found[1] if found else None


def _destination(given: str, info: ValidationInfo) -> str:
    """Returns a destination in its usual spelling: a URL, or an absolute path."""
    scheme, is_url, rest = given.strip().partition("://")
    if not is_url:
        is_repository = hub_repository(f"hf://{given}") and hub.is_hub_id(given, info.context or Path())
        return f"hf://{given}" if is_repository else absolute(given, info)
    url = f"{scheme.lower()}://{rest}".rstrip("/")
    if may_hold_credentials(url):
        raise ValueError("seems to hold credentials, and a config is stored in clear. Use variables or publish.secrets")
    if repository := hub_repository(url):
        return f"hf://{repository}"
    if url.startswith("file://"):
        return absolute(unquote(rest), info)
    if "://" not in url or (url.startswith(("http", "memory", "hf")) and not url.startswith("hf://buckets/")):
        raise ValueError("must be a folder, hf://OWNER/NAME, or a URL that can be written, such as s3://bucket/run")
    return url


Destination = Annotated[str, BeforeValidator(as_text), AfterValidator(_destination)]


class PublishSettings(Settings):
    to: Destination | None = None
    """Where verified grafts go: `hf://OWNER/NAME`, an fsspec URL such as `s3://bucket/run`, or a folder."""
    grafts: Literal["all", "best"] = "all"
    """all: publish each graft that passes the gate. best: only the best model, at the end; this needs `evaluate`."""
    private: bool = True
    """Whether a hub repository must be private."""
    backup: Destination | None = None
    """An fsspec URL or a folder for a copy of the run, which `regraft run` and `regraft restore` fetch."""
    release: Literal["stop", "delete"] | Arguments | None = None
    """At the end, stop or delete the RunPod pod, or run this command."""
    release_seconds: float = Field(120, ge=0)
    """A pod that is still running this long after it was released is a failure. 0: take runpodctl's word."""
    lasting_folders: list[LocalPath] = []
    """Folders that the release does not wipe, such as a mounted share."""
    secrets: dict[str, str] = {}
    """Variables to set from Prefect Secret blocks, such as `{HF_TOKEN: hub-token}`."""

    @property
    def destinations(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.to, self.backup))))

    @field_validator("backup")
    @classmethod
    def _no_repository(cls, given: str | None) -> str | None:
        if given and hub_repository(given):
            raise ValueError("a hub repository would keep every older copy in its history. Name a bucket, or ./FOLDER")
        return given

    @field_validator("release", mode="before", json_schema_input_type=bool | str | list[str] | None)
    @classmethod
    def _action_or_command(cls, given: Any) -> Any:
        if given is None or isinstance(given, bool):
            return "stop" if given else None
        if given in ("stop", "delete"):
            return given
        if not isinstance(given, list) or not given:
            raise ValueError("must be stop, delete, or a command as a list, such as [sudo, poweroff]")
        return words_without_secrets(given)

    @field_validator("secrets")
    @classmethod
    def _only_names(cls, given: dict[str, str]) -> dict[str, str]:
        for variable, block in given.items():
            if not (re.fullmatch(r"\w+", variable, re.ASCII) and re.fullmatch(r"(secret/)?[a-z0-9-]+", block)):
                raise ValueError("takes a variable and the name of its Secret block, never the secret itself")
        return given


def publish_settings(stages: Stages) -> PublishSettings:
    return stages.settings_of(PublishSettings) or PublishSettings()
