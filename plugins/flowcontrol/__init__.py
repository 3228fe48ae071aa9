"""Plugins that decide when requests leave the queue, and in what order."""
