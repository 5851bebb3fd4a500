"""The life cycle of a row in `tasks`."""
