"""Readers of a user's own data. Each gives a `Listing` of sources, or asks a question."""
