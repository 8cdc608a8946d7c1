"""What is done to each checkpoint, in every flow, while training goes on. A stage with no settings does nothing.

    graft ───────────┬─► verify ─► evaluate ─► export ─► publish ─► clean up ─► back up the weights
    restore ─► tune ─┘                                              ▲           ▲
    back up ────────────────────────────────────────────────────────┘           │
    keep the inputs ────────────────────────────────────────────────────────────┘

`tune` waits for the last checkpoint. Its winner then takes the way of any graft.
"""

from regraft.run.stage import Stage
from regraft.stages.backup.stage import Audit, BackUp, BackUpWeights, Restore
from regraft.stages.cleanup.inputs import KeepInputs
from regraft.stages.cleanup.stage import CleanUp
from regraft.stages.evaluate.stage import Evaluate
from regraft.stages.export.stage import Export
from regraft.stages.graft.stage import Graft
from regraft.stages.graft.verify import Verify
from regraft.stages.publish.stage import Publish
from regraft.stages.tune.stage import Tune

STAGES: list[Stage] = [
    Graft(),
    Restore(),
    Tune(after=[Restore]),
    Verify(after=[Graft, Tune]),
    Evaluate(after=[Verify]),
    Export(after=[Evaluate]),
    Publish(after=[Export]),
    BackUp(),
    CleanUp(after=[Publish, BackUp]),
    KeepInputs(),
    BackUpWeights(after=[CleanUp, KeepInputs]),
    Audit(),
]
