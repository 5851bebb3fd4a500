"""Steps, children and deadlock detection."""
