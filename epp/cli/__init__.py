"""Internal: a module a command, and the wiring they share."""
