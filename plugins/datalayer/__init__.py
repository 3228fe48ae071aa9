"""Plugins that find endpoints and read their state."""
