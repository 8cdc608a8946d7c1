"""Describes what a run needs written before it trains. This module is quick to import."""

import math
from dataclasses import dataclass
from pathlib import Path

from regraft.data.settings import DataSettings, DataSource
from regraft.graft.settings import ModelSettings
from regraft.stages.synthesize.settings import USUAL_TIMES, SynthesizeSettings

LONGEST_REPLAY = 256  # The most tokens of one text of the replay.
ENOUGH_REPLAY = 2_000_000  # A short budget of training never cuts the replay below this many tokens.


@dataclass(frozen=True)
class Synthesis:
    """The settings that the stage works from."""

    root: Path
    model: ModelSettings
    data: DataSettings
    evaluated: tuple[DataSource, ...]
    settings: SynthesizeSettings
    questions: int  # The most test questions to write.
    start_from: str | None
    trust_remote_code: bool
    trained_tokens: int | None = None  # The run's budget, unless that is given in epochs.
    restart: bool = False

    @property
    def most_replay(self) -> float:
        """The most tokens of replay that the base model writes. By default, none is repeated within an epoch."""
        replay = self.data.replay
        assert replay
        seen = math.ceil(replay.share * self.trained_tokens) if self.trained_tokens else math.inf
        return replay.most_tokens or max(seen, ENOUGH_REPLAY)

    @property
    def samples_replay(self) -> bool:
        return bool(self.data.replay and not self.data.replay.corpus)

    @property
    def reads_documents(self) -> bool:
        return self.settings.writes_texts or bool(self.questions)

    @property
    def generator_name(self) -> str | None:
        settings = self.settings
        return settings.endpoint.model if settings.endpoint else settings.model or self.model.instruct

    @property
    def earlier_runs(self) -> list[Path]:
        """The folders that may hold the journal and the edits of the run that this run starts from."""
        return [Path(self.start_from), Path(self.start_from).parent] if self.start_from else []

    def __str__(self) -> str:
        settings, parts = self.settings, []
        if self.reads_documents:
            times = settings.times or USUAL_TIMES
            budget = f"{settings.tokens:,} tokens" if settings.tokens else f"{times:g} times the documents' tokens"
            least = f" (or {settings.min_tokens:,}, if more)" if settings.min_tokens and not settings.tokens else ""
            wanted = [f"texts, up to {budget}{least}"] if settings.writes_texts else []
            if self.questions:
                wanted.append("questions")
            where = f" at {settings.endpoint.url}, which is sent the documents," if settings.endpoint else ""
            parts.append(f"{self.generator_name}{where} writes {', and '.join(wanted)}")
        if self.samples_replay:
            parts.append(f"{self.model.base} writes the replay")
        return "; ".join(parts)
