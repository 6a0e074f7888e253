"""Passes over a source: reduce each partition, merge the results."""
