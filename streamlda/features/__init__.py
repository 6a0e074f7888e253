"""Table columns to numbers, and kernel feature maps."""
