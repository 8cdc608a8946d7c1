"""What is done to each checkpoint, in every flow, while training goes on. A stage with no settings does nothing.

    graft ───────────┬─► verify ─► evaluate ─► export ─► publish ─► clean up ─► back up the weights
    restore ─► tune ─┘                                              ▲           ▲
    back up ────────────────────────────────────────────────────────┘           │
    keep the inputs ────────────────────────────────────────────────────────────┘

`tune` waits for the last checkpoint. Its winner then takes the way of any graft.
"""

from regraft.stages.backup import Audit, BackUp, BackUpWeights, Restore
from regraft.stages.cleanup import CleanUp
from regraft.stages.evaluate import Evaluate
from regraft.stages.export import Export
from regraft.stages.graft import Graft
from regraft.stages.inputs import KeepInputs
from regraft.stages.publish import Publish
from regraft.stages.stage import Stage
from regraft.stages.tune import Tune
from regraft.stages.verify import Verify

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
