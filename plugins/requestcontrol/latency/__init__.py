"""One small online model of latency, and the plugins that route by it."""
