"""Stored schedules and their runs."""
