"""The one place where the names in a config, and a user's own parts, become objects."""
