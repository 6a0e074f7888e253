"""Statistics to discriminants."""
