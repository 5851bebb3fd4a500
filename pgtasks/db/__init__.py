"""Connections, pooling and statement rendering. Nothing here knows a pgtasks table."""
