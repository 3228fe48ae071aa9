"""Draws the comparison of paths."""

from matplotlib.figure import Figure


def draw(results, path):
    """For each title, rows of a path's name, its proxy's and picker's CPU, and its first byte."""
    figure = Figure(figsize=(10, 2.4 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), 2, sharey="row", squeeze=False)
    for (title, rows), (cpu, latency) in zip(results.items(), grid, strict=True):
        names, proxy, picker, first_byte = zip(*rows, strict=True)
        cpu.barh(names, proxy, color="#9aa4b2", label="Envoy, or the router")
        bars = cpu.barh(names, picker, left=proxy, color="#1f6feb", label="The picker")
        cpu.bar_label(bars, [f"{a + b:.1f}" for a, b in zip(proxy, picker, strict=True)], padding=2)
        latency.bar_label(latency.barh(names, first_byte, color="#9aa4b2"), fmt="%.1f", padding=2)
        cpu.invert_yaxis()
        for axes, what in ((cpu, "CPU ms a request"), (latency, "median first byte, ms")):
            axes.set_title(f"{title}: {what}", fontsize=10)
            axes.set_xticks([])
            axes.margins(x=0.12)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    grid[0][0].legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)
