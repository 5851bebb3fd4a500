import os

SECRET_KEY = "only-for-this-example"
DEBUG = True
ROOT_URLCONF = "shop.views"
INSTALLED_APPS = ["pgtasks.django", "shop"]

# The host, the user and the password come from PGHOST, PGUSER and PGPASSWORD.
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ.get("PGDATABASE", "shop"),
    }
}
