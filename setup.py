"""Ships migrations/ as pgtasks.migrations; pyproject.toml cannot mix that with discovery."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["pgtasks", "pgtasks.*"]),
        "pgtasks.migrations",
        "pgtasks.migrations.versions",
    ],
    py_modules=["pytest_pgtasks"],
    package_dir={"pgtasks.migrations": "migrations"},
)
