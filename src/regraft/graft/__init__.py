"""Makes one graft: plans it without writing anything, writes it with its manifest, and verifies it."""
