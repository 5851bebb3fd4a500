"""Read-only queries for the inspector."""
