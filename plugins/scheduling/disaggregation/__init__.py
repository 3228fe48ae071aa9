"""Encode, prefill and decode on different endpoints."""
