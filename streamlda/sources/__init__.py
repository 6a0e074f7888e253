"""Inputs as partitions of rows, and output writers."""
