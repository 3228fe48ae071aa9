"""What replicas tell each other. docs/replicas.md has the format and the bounds."""
