"""CSV, TSV and JSON Lines files as tables. `opening.open_text` is the way in."""
