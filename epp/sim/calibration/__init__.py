"""Measuring a real model server, and fitting the engine model to it."""
