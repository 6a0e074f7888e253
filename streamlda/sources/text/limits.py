"""How large the pieces of a text file may be."""

MAX_RECORD_BYTES = 16 << 20
MAX_COLUMNS = 100_000
MAX_NESTING = 100
SAMPLE_BYTES = 1 << 20
