"""What the picker costs. `make bench` runs it, and docs/performance.md has the method."""
