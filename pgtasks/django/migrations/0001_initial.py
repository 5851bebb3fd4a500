from django.db import migrations

from pgtasks.django.operations import UpgradeSchema


class Migration(migrations.Migration):  # type: ignore[misc]
    """Installs the pgtasks schema."""

    initial = True
    operations = (UpgradeSchema("base", "0001"),)
