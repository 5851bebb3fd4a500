"""A seeded mixed workload with fault injection, and an audit of the results."""
