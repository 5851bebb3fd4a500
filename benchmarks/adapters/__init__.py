"""One adapter for each system. `driver` runs them, each in its own environment."""
