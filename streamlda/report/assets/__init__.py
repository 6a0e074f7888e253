"""The style sheet and the script that go into every report."""
