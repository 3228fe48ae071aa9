"""Flow control: who waits while the pool is full, and who goes next."""
