"""Internal: Envoy's bootstrap, host list and process."""
