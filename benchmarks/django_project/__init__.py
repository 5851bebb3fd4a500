"""A Django project at default settings, on the database that PGTASKS_DATABASE_URL names."""
