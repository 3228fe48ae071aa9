"""Internal: what operators talk to."""
