"""The stages of every flow, with the order in which each model passes through them. One with no settings does nothing.

    graft ───────────┬─► verify ─► evaluate ─► export ─► publish ─► clean up ─► back up the weights
    restore ─► tune ─┘                                              ▲           ▲
    back up ────────────────────────────────────────────────────────┘           │
    keep the inputs ────────────────────────────────────────────────────────────┘

`tune` waits for the last checkpoint, and its winner then passes through the later stages like any graft. `synthesize`
works before training, and `release` after all else.
"""

from regraft.run.stage import Stage
from regraft.stages.backup.stage import BackUp, BackUpWeights, Restore
from regraft.stages.cleanup.inputs import KeepInputs
from regraft.stages.cleanup.stage import CleanUp
from regraft.stages.destinations.audit import Audit
from regraft.stages.evaluate.stage import Evaluate
from regraft.stages.export.stage import Export
from regraft.stages.graft.stage import Graft
from regraft.stages.graft.verify import Verify
from regraft.stages.publish.stage import Publish
from regraft.stages.release.stage import Release
from regraft.stages.synthesize.stage import Synthesize
from regraft.stages.tune.stage import Tune

STAGES: list[Stage] = [
    Synthesize(),
    Graft(),
    Restore(),
    Verify(after=[Graft, Tune]),
    Evaluate(after=[Verify]),
    Tune(after=[Restore]),
    Export(after=[Evaluate]),
    Publish(after=[Export]),
    BackUp(),
    CleanUp(after=[Publish, BackUp]),
    KeepInputs(),
    BackUpWeights(after=[CleanUp, KeepInputs]),
    Audit(),
    Release(),
]
