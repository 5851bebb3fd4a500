"""The worker: one module for each service, and the supervisor above them."""
