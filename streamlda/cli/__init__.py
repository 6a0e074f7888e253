"""The streamlda command: arguments, progress and printed results."""
