"""A parser for each API that model servers speak."""
