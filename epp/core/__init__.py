"""Internal: the plugin registry, the pipeline and the endpoint pool."""
