"""Recursions over plain arrays. Nothing here knows about models."""
