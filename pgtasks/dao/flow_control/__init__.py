"""Lanes, limits, debounce and unique keys."""
