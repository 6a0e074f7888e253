"""Mergeable per-class statistics and the kernels that compute them."""
