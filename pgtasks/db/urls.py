"""Parses database URLs and validates schema names."""

import functools
import os
import re
from urllib.parse import quote, unquote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import Conninfo, PGconn
from psycopg.sql import Identifier

from pgtasks.errors import ConfigurationError

DEFAULT_SCHEMA = "pgtasks"
URL_VARIABLES = ("PGTASKS_DATABASE_URL", "DATABASE_URL")
MAX_NAME_BYTES = 63
LIBPQ_OPTIONS = {option.keyword.decode() for option in Conninfo.parse(b"")}

_EXAMPLE_URL = "postgresql://user:password@host:5432/database"
_SCHEME = re.compile(r"(?:jdbc:)?([a-z][a-z0-9]*)(\+\w+)?://", re.IGNORECASE)
_POSTGRES_SCHEMES = {"postgresql", "postgres", "postgis", "pgsql", "psql"}
# As in SQLAlchemy, a password may hold "/" and "?" unescaped. It may hold "@" too.
_CREDENTIALS = re.compile(r"([^:/?]*)(?::((?:(?!\?\w+=)[^@])*(?:@[^/?]*)?))?@")
_OPTION_SEPARATOR = re.compile(r"(?<=-c)\+|\+(?=-)")
_PORTS = re.compile(r"[0-9]{0,5}(,[0-9]{0,5})*")
# Options of other drivers that do not affect how libpq connects.
_DRIVER_OPTIONS = {"pgbouncer", "prepared_statement_cache_size", "statement_cache_size", "supa"}
_RESOLVED_OPTIONS = {
    *("host", "hostaddr", "port", "dbname", "user", "target_session_attrs", "connect_timeout"),
    *("fallback_application_name", "keepalives_idle", "keepalives_interval", "keepalives_count"),
}
# libpq rejects this value after it has applied its defaults, and before it opens a socket.
_ABORT_CONNECT = {"channel_binding": "invalid"}
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}

# Bytes that are not UTF-8 must be refused, not replaced.
_unquote = functools.partial(unquote, errors="surrogateescape")


def get_url_from_environment() -> str:
    """Return the first of `URL_VARIABLES` that is set, or raise `ConfigurationError`."""
    for variable in URL_VARIABLES:
        if url := os.environ.get(variable, "").strip():
            return url
    raise ConfigurationError(
        f"no database URL: set PGTASKS_DATABASE_URL or DATABASE_URL, as in {_EXAMPLE_URL}"
    )


def build_conninfo(url: object) -> str:
    """Convert a libpq URL, a keyword string or a URL object to a libpq connection string."""
    return make_conninfo("", **_parse_parameters(url))


def resolve_parameters(url: object) -> dict[str, str]:
    """Return the parameters of `url`, completed from its service file and the PG* variables.

    Of the inherited parameters it returns those that name the database or have a pgtasks default,
    unless a service file merely repeats libpq's built-in value.
    """
    parameters = _parse_parameters(url)
    probe = PGconn.connect_start(make_conninfo("", **parameters | _ABORT_CONNECT).encode())
    options = probe.info
    probe.finish()
    inherited = {
        option.keyword.decode(): os.fsdecode(option.val)
        for option in options
        if option.val and option.keyword.decode() in _RESOLVED_OPTIONS
        if option.val != option.compiled or (option.envvar and option.envvar in os.environb)
    }
    return inherited | parameters


def describe_url(url: object) -> str:
    """Return `url` as host:port/database, without credentials, for logs and messages."""
    parameters = resolve_parameters(url)
    hosts = (parameters.get("host") or parameters.get("hostaddr", "")).split(",")
    ports = parameters.get("port", "").split(",")
    servers = (
        f"{f'[{host}]' if ':' in host else host or 'localhost'}:{port or 5432}"
        for host, port in zip(hosts, ports * len(hosts), strict=False)
    )
    return f"{','.join(servers)}/{parameters.get('dbname') or parameters.get('user', '')}"


def validate_schema_name(name: object) -> str:
    """Return `name`, or raise `ConfigurationError` if PostgreSQL would reject or truncate it."""
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"schema must be a name such as 'pgtasks', not {name!r}")
    if not _is_storable(name):
        raise ConfigurationError(f"schema {name[:80]!r} has a character that PostgreSQL refuses")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ConfigurationError(f"schema {name[:80]!r} is longer than {MAX_NAME_BYTES} bytes")
    if name.startswith("pg_"):
        raise ConfigurationError(f"schema {name!r} starts with 'pg_', which PostgreSQL reserves")
    return name


def quote_schema(name: str) -> str:
    """Return `name` as an SQL identifier. Double its "%" for a statement that has parameters."""
    return Identifier(validate_schema_name(name)).as_string()


def _is_storable(text: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", text)


def _parse_parameters(url: object) -> dict[str, str]:
    text = _convert_to_text(url)
    if scheme := _SCHEME.match(text):
        if scheme[1].lower() not in _POSTGRES_SCHEMES:
            raise ConfigurationError(f"the database URL is for {scheme[1]}; write {_EXAMPLE_URL}")
        is_sqlalchemy = bool(scheme[2]) or hasattr(url, "render_as_string")
        parameters = _parse_url(text[scheme.end() :], is_sqlalchemy)
    else:
        parameters = _parse_with_libpq(text)
    if not _PORTS.fullmatch(parameters.get("port", "")) or not all(
        map(_is_storable, parameters.values())
    ):
        raise _create_parse_error()
    return parameters


def _convert_to_text(url: object) -> str:
    if hasattr(url, "render_as_string"):  # str() of a SQLAlchemy URL masks the password
        url = url.render_as_string(hide_password=False)
    elif hasattr(url, "unicode_string"):  # pydantic's PostgresDsn
        url = str(url)
    if not isinstance(url, str):
        raise ConfigurationError(f"the database URL must be a string, not {type(url).__name__}")
    text = url.strip()
    if text[:1] in ("'", '"') and text.endswith(text[0]):
        text = text[1:-1].strip()
    if not text:
        raise ConfigurationError(f"the database URL is empty; write {_EXAMPLE_URL}")
    if not _is_storable(text):
        raise _create_parse_error()
    return text


def _parse_url(remainder: str, is_sqlalchemy: bool) -> dict[str, str]:
    """Return the parameters in `remainder`, the part of a URL after "://"."""
    parameters = {}
    if credentials := _CREDENTIALS.match(remainder):
        fields = zip(("user", "password"), credentials.groups(), strict=True)
        parameters = {key: _unquote(value) for key, value in fields if value}
        remainder = remainder[credentials.end() :]
    location, _, query = remainder.partition("?")
    # This is the end of a password, which would be parsed as a host and appear in messages.
    if "@" in location:
        raise _create_parse_error()
    if location.startswith("//"):  # Cloud SQL's form for django-environ: //cloudsql/INSTANCE/DB
        directory, _, database = location[1:].rpartition("/")
        if not directory:
            raise _create_parse_error()
        location = f"{quote(_unquote(directory), safe='', errors='surrogateescape')}/{database}"
    parameters |= _parse_with_libpq(f"postgresql://{location.replace(' ', '%20')}")
    return parameters | _parse_query(query, is_sqlalchemy)


def _parse_query(query: str, is_sqlalchemy: bool) -> dict[str, str]:
    parameters: dict[str, str] = {}
    servers = []
    for pair in filter(None, query.split("&")):
        key, equals, raw = pair.partition("=")
        # "+" is a space for SQLAlchemy. For libpq it is literal, but "-c+name=value" is invalid.
        if is_sqlalchemy:
            raw = raw.replace("+", " ")
        value = _unquote(_OPTION_SEPARATOR.sub(" ", raw) if key == "options" else raw)
        if not (equals and key.isidentifier()):
            raise _create_parse_error()
        if key == "host":  # SQLAlchemy's form for several servers is ?host=a:5432&host=b:5433
            with_port = re.fullmatch(r"([^:]*):(\d+)", value)
            servers.append(with_port.groups() if with_port else (value, ""))
        elif key == "unix_sock" and (path := re.fullmatch(r"(.+)/\.s\.PGSQL\.(\d+)", value)):
            servers.append(path.groups())  # pg8000's option, in Cloud SQL's examples
        elif key == "ssl":
            parameters.setdefault("sslmode", _SSL_MODES.get(value.lower(), value.lower()))
        elif key in LIBPQ_OPTIONS:
            parameters[key] = value
        elif key not in _DRIVER_OPTIONS:
            raise ConfigurationError(
                f"the database URL has an option that libpq does not support: remove {key!r}"
            )
    for key, values in zip(("host", "port"), zip(*servers, strict=True), strict=False):
        if any(values):
            parameters[key] = ",".join(values)
    return parameters


def _parse_with_libpq(text: str) -> dict[str, str]:
    try:
        return {key: str(value) for key, value in conninfo_to_dict(text).items()}
    except ProgrammingError, UnicodeError:
        raise _create_parse_error() from None  # libpq's own message quotes the password


def _create_parse_error() -> ConfigurationError:
    return ConfigurationError(
        f"the database URL cannot be parsed; write {_EXAMPLE_URL}, with special characters "
        "percent-encoded, or keywords such as 'host=localhost dbname=shop'"
    )
