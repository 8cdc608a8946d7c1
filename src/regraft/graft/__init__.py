"""One graft: plan (writes nothing), execute, manifest, verify."""
