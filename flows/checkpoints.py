"""What is done to each checkpoint, in every flow, while training goes on. A stage with no settings does nothing.

    graft ─┬─► verify ─► evaluate ─► export ─► publish ─► clean up ─► back up the undo record
    tune ──┘                                              ▲
    back up ──────────────────────────────────────────────┘

`tune` waits for the last checkpoint. Its winner then takes the way of any graft.
"""

from regraft.stages.backup import Audit, BackUp, BackUpUndo
from regraft.stages.cleanup import CleanUp
from regraft.stages.evaluate import Evaluate
from regraft.stages.export import Export
from regraft.stages.graft import Graft
from regraft.stages.publish import Publish
from regraft.stages.stage import Stage
from regraft.stages.tune import Tune
from regraft.stages.verify import Verify

STAGES: list[Stage] = [
    Graft(),
    Tune(),
    Verify(after=[Graft, Tune]),
    Evaluate(after=[Verify]),
    Export(after=[Evaluate]),
    Publish(after=[Export]),
    BackUp(),
    CleanUp(after=[Publish, BackUp]),
    BackUpUndo(after=[CleanUp]),
    Audit(),
]
