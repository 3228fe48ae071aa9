"""Filters, scorers, pickers and profile handlers."""
