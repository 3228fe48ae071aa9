"""Internal: Envoy's ext_proc protocol."""
