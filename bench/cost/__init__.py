"""What the picker costs. `make bench` runs it, and docs/benchmarks.md has the method."""
