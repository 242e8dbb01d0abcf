"""The experiments behind docs/results.md, and what they measured."""
