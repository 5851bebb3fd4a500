"""Declaring and enqueueing tasks, and the context that a handler receives."""
