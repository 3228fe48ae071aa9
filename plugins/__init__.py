"""The built-in plugins. Internal: configs name them by type."""
