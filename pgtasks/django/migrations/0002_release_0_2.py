from django.db import migrations

from pgtasks.django.operations import UpgradeSchema


class Migration(migrations.Migration):  # type: ignore[misc]
    """Upgrades the pgtasks schema for 0.2."""

    dependencies = (("pgtasks", "0001_initial"),)
    operations = (UpgradeSchema("0001", "0002"),)
