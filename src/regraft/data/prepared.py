"""A run's data, ready for the trainer: in today's order, or in that of the first release if that began the run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.model_files import CONFIG
from regraft.core.errors import InputError
from regraft.core.storage import read_json
from regraft.data.files import Ledger, files_of
from regraft.data.isolation import isolates_documents
from regraft.data.selection import select
from regraft.data.settings import DataSettings, DataSource, Written
from regraft.data.summary import SourceSummary, Summary, summarise
from regraft.data.tokenizer import chat_tokenizer
from regraft.graft.model_config import setting


class Prepared:
    """`evaluated` are the sources of the evaluation, which the training data is held against."""

    train: Any
    validation: Any  # None if there is none.

    def __init__(
        self,
        settings: DataSettings,
        tokenizer: Any,
        cache: Path,
        evaluated: Sequence[DataSource] = (),
        written: Written | None = None,
    ) -> None:
        self._settings, self.tokenizer, self._cache = settings, tokenizer, cache
        self._selection = select(settings, tokenizer, cache, evaluated, written)
        self.train, self.validation = self._selection.train, self._selection.validation

    @property
    def token_count(self) -> int:
        return sum(self.train.token_counts)

    def summary(self) -> Summary:
        return summarise(self._selection, self._settings, self._cache)

    def is_isolated_in(self, base: Path) -> bool:
        return self._settings.isolate_documents and isolates_documents(read_json(base / CONFIG))

    def check_rows(self, base: Path) -> None:
        """Raises for a token that the model's embedding has no row for."""
        rows = setting(read_json(base / CONFIG), "vocab_size")
        for part in (*self.train.parts, *(self.validation.parts if self.validation else ())):
            if isinstance(rows, int) and (highest := part.store.highest_id) >= rows:
                chatting = chat_tokenizer(self.tokenizer)
                token = chatting.convert_ids_to_tokens(highest)
                raise InputError(
                    f"{part.store.source.path}: needs the token {token} (id {highest}), and the base model, {base}, "
                    f"has rows for only {rows} tokens. Train on plain text, or on a copy of the base that is saved "
                    f"after `resize_token_embeddings({len(chatting)})`."
                )


class PreparedAsByFirstRelease(Prepared):
    def __init__(
        self,
        settings: DataSettings,
        tokenizer: Any,
        cache: Path,
        evaluated: Sequence[DataSource] = (),
        written: Written | None = None,
    ) -> None:
        from regraft.data.first_release.sets import load_sets

        self._settings, self.tokenizer = settings, tokenizer
        self.train, self.validation = load_sets(settings, tokenizer, cache)
        newer = {"data.deduplicate": settings.deduplicate, "data.replay": settings.replay}
        self._ignored = [name for name, value in (newer | {"synthesize": written and written.texts}).items() if value]

    @property
    def token_count(self) -> int:
        from regraft.data.first_release.sets import token_count

        return token_count(self.train)

    def summary(self) -> Summary:
        from regraft.data.first_release.reading import files_of as files_then

        sources, ledger = self._settings.train, Ledger()
        read = [str(path) for source in sources for path in files_then(source)]
        for path in (path for source in sources for path in files_of(source, ledger) if str(path) not in read):
            ledger.skipped[str(path)] = "the release that began this run did not read such files"
        paths, tokens = ", ".join(source.path for source in sources), self.token_count
        ignored = "".join(f", and {name} does not apply" for name in self._ignored)
        return Summary(
            [SourceSummary(paths, "train", tokens, files=read, tokens_an_epoch=tokens)],
            len(self.train),
            len(self.validation) if self.validation else 0,
            {path: cause for path, cause in (ledger.skipped | ledger.passed_over).items() if path not in read},
            warnings=[f"the first release began this run, so it keeps its sequences and its split{ignored}."],
        )

    def is_isolated_in(self, base: Path) -> bool:
        return False

    def check_rows(self, base: Path) -> None:
        pass


def way_of_preparing(as_first_release: bool) -> type[Prepared]:
    return PreparedAsByFirstRelease if as_first_release else Prepared
