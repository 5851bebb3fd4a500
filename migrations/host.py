"""Adds pgtasks to another project's Alembic history."""

import os
from collections.abc import Mapping
from configparser import Error as ConfigError
from pathlib import Path

from alembic.config import Config
from alembic.script import Script, ScriptDirectory
from alembic.util import CommandError, rev_id

from pgtasks.db.urls import DEFAULT_SCHEMA, validate_schema_name
from pgtasks.errors import ConfigurationError

from .script import BASE, head


def include_name(
    name: str | None,
    type_: str,
    parent_names: Mapping[str, str | None],
    schema: str = DEFAULT_SCHEMA,
) -> bool:
    """Return False for the pgtasks `schema`, so that Alembic's autogenerate ignores it.

    Pass this as `include_name` to `context.configure` when `include_schemas=True`. For another
    schema name, use `functools.partial(include_name, schema=...)`.
    """
    return (type_, name) != ("schema", schema)


def init_alembic(
    config_path: str | os.PathLike[str] = "alembic.ini",
    schema: str = DEFAULT_SCHEMA,
    parent: str | None = None,
) -> Path:
    """Write the Alembic revision that installs or upgrades pgtasks, and return its path.

    `config_path` is the project's alembic.ini or pyproject.toml. If the project already has the
    revision for this release, nothing is written. `parent` is the head to extend, as in
    `alembic revision --head`. With several heads, an upgrade extends the branch that has pgtasks.
    Raises `ConfigurationError` if `schema` is "public" or the project cannot be loaded or extended.
    """
    if validate_schema_name(schema) == "public":
        raise ConfigurationError(
            "schema 'public' holds your own alembic_version table; give pgtasks a schema of its own"
        )
    path = Path(config_path)
    if not path.is_file():
        raise ConfigurationError(f"{path} does not exist; name your project's alembic.ini")
    try:
        return _write_revision(_load_script_directory(path), schema, parent)
    except (CommandError, ConfigError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split())
        raise ConfigurationError(f"cannot add a revision to {path}: {reason}") from error


def _load_script_directory(path: Path) -> ScriptDirectory:
    if path.suffix == ".toml":
        return ScriptDirectory.from_config(Config(toml_file=path))
    toml = path.with_name("pyproject.toml")
    return ScriptDirectory.from_config(Config(path, toml_file=toml if toml.exists() else None))


def _choose_head(scripts: ScriptDirectory, installed: Script | None) -> str:
    """Return the only head, among those that descend from `installed` if that is set."""
    if installed:
        heads = [s.revision for s in scripts.walk_revisions(installed.revision) if s.is_head]
    else:
        heads = scripts.get_heads()
    if len(heads) > 1:
        raise CommandError(
            f"it has several heads: pass --head with one of {', '.join(sorted(heads))}"
        )
    return heads[0] if heads else "head"


def _write_revision(scripts: ScriptDirectory, schema: str, parent: str | None) -> Path:
    existing_scripts: dict[str, Script] = {
        script.module.PGTASKS_REVISION: script
        for script in scripts.walk_revisions()
        if getattr(script.module, "PGTASKS_SCHEMA", None) == schema
    }
    previous = max(existing_scripts, default=BASE)
    if existing_scripts and previous >= head():
        return Path(existing_scripts[previous].path)
    installed = existing_scripts.get(previous)
    script = scripts.generate_revision(
        rev_id(),
        f"{'Upgrade' if existing_scripts else 'Install'} pgtasks",
        head=parent or _choose_head(scripts, installed),
        # Orders the two revisions even if `parent` is on another branch.
        depends_on=installed.revision if installed and parent else None,
        imports="import pgtasks.migrations\n\n"
        "# `pgtasks init alembic` reads these to see what this history installs.\n"
        f"PGTASKS_SCHEMA = {schema!r}\nPGTASKS_REVISION = {head()!r}",
        upgrades="pgtasks.migrations.upgrade(op.get_bind(), PGTASKS_REVISION, PGTASKS_SCHEMA)",
        downgrades=f"pgtasks.migrations.downgrade(op.get_bind(), {previous!r}, PGTASKS_SCHEMA)",
    )
    if script is None:
        raise CommandError("its file_template gives a name that Alembic does not load")
    path = Path(script.path)
    source = path.read_text(encoding="utf-8")
    if "PGTASKS_SCHEMA =" not in source or "migrations.upgrade(" not in source:
        path.unlink()
        raise CommandError("its script.py.mako must use ${imports} and ${upgrades}")
    return path
