"""The undo record, which clean-up leaves beside a graft so that the checkpoint's weights can be rebuilt."""
