"""What the worker, the consumer, `drain` and the inspector share."""
