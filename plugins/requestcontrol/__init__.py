"""Plugins that act before and after scheduling."""
