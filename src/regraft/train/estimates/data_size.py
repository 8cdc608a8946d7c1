"""The size of a run's data, with the texts and the replay that are still to be written."""

from typing import NamedTuple

from regraft.train.launch.job import Job


class DataSize(NamedTuple):
    source_tokens: int  # Of the user's own data.
    documents: int
    sequences: int  # In an epoch of all the data.
    replay_tokens: int = 0  # In an epoch, if the base model is still to write them.

    def with_unwritten(self, job: Job, *, texts: bool = True, replay: bool = True) -> "DataSize":
        """Returns the size once `synthesize` has written the job's texts, its replay, or both."""
        assert job.data
        length, sequences, replay_tokens = job.data.max_length, float(self.sequences), 0
        if texts and job.written.texts and job.synthesize:
            # A few documents may leave much of their last sequence empty. The texts about them will not.
            tokens = max(self.source_tokens, 1)
            sequences = tokens * (1 + job.synthesize.times_of(tokens)) / length
        if replay and job.written.replay and job.data.replay:
            replay_tokens = round(job.data.replay.tokens_beside(round(sequences * length)))
        return self._replace(sequences=max(round(sequences + replay_tokens / length), 1), replay_tokens=replay_tokens)
