"""Internal: simulated model servers and traffic."""
