"""There are no models, but Django sends `post_migrate` only to apps that have this module."""
