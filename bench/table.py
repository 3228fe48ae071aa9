"""Prints Markdown tables, so that a run's output can replace the tables of docs/benchmarks.md."""


def head(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def counted(answers):
    """A Counter of HTTP statuses, as text."""
    return ", ".join(f"{answers[status]:,} got {status}" for status in sorted(answers, key=str))
