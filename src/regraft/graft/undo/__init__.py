"""The undo record: what clean-up leaves beside a graft, so that the checkpoint's weights can be had back."""
