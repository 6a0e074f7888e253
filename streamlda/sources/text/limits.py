"""How large the pieces of a text file may be."""

MAX_RECORD_BYTES = 16 << 20
MAX_COLUMNS = 100_000
# Fields read from JSON, for each byte of a typical line. Every one is decoded for every line.
MAX_FIELDS_PER_BYTE = 100
MAX_NESTING = 100
SAMPLE_BYTES = 1 << 20
