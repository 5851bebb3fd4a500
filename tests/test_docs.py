"""The manual's examples run and type-check, and its links resolve."""

import os
import re
import runpy
import secrets
import subprocess
import sys
import textwrap
from pathlib import Path

import psycopg
import pytest

import pgtasks
from pgtasks.migrations import migrate
from pgtasks.testing import drain

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages are complete programs. The examples on the others start from PRELUDE.
TUTORIALS = [ROOT / "README.md", ROOT / "docs/tutorial.md"]
PRELUDE = ROOT / "tests/support/manual_prelude.py"

# An example that contains one of these is type-checked but not run.
NOT_RUNNABLE = (
    "django",  # needs a Django project
    "from shop.",  # imports the reader's package
    "context.configure(",  # runs inside Alembic's env.py
    "Payment(",  # part of a handler's body
    "# error:",  # shows a type error
    "while True:",  # never returns
    ").run()",  # never returns
)
# The tasks that an example only declares, with arguments to run them with.
TASK_ARGUMENTS = {
    "fulfil": [1],
    "export": [2],
    "credit": [1, 5],
    "poll": [],
    "sync_account": [1],
    "reserve_order": [1],
    "bill_order": [1],
    "renew": [1, 11],
}


def find_code_blocks(page, language=r"\w+"):
    """Return the line number, language and text of each fenced block of `page`."""
    text = page.read_text()
    return [
        (text.count("\n", 0, match.start()) + 2, match[1], match[2])
        for match in re.finditer(rf"```({language})\n(.*?)```", text, re.DOTALL)
    ]


def find_runnable_examples(page):
    return [
        (line_number, code)
        for line_number, _, code in find_code_blocks(page, "python")
        if page not in TUTORIALS and not any(marker in code for marker in NOT_RUNNABLE)
    ]


def run_tutorial(page, directory, url):
    """Append each block that begins `# name.py` to that file, and run each console block.

    Return the number of output lines that were compared.
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "DATABASE_URL": url, "PATH": path, "COLUMNS": "200"}
    line_count = 0
    for _, language, block in find_code_blocks(page, "python|console"):
        if language == "python":
            with (directory / re.match(r"# (\w+\.py)\n", block)[1]).open("a") as file:
                file.write(block)
            continue
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *expected_lines = step.splitlines()
            process = subprocess.run(
                command, shell=True, cwd=directory, env=environment, capture_output=True, text=True
            )
            assert process.returncode == 0, process.stdout + process.stderr
            for line in expected_lines:
                assert line in process.stdout, command
                line_count += 1
    return line_count


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_prints_the_output_that_it_shows(page, tmp_path, empty_database):
    assert run_tutorial(page, tmp_path, empty_database) > 0


@pytest.mark.parametrize("page", [*filter(find_runnable_examples, PAGES)], ids=lambda p: p.name)
def test_python_examples_run(page, empty_database, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", empty_database)
    migrate(empty_database)
    for line_number, code in find_runnable_examples(page):
        prelude = runpy.run_path(PRELUDE, run_name="prelude")
        namespace = prelude | {"__name__": "example"}
        try:
            # The padding makes a traceback show the page's own line numbers.
            exec(compile("\n" * (line_number - 1) + code, page, "exec"), namespace)
            prelude["session"].commit()
            for name, arguments in TASK_ARGUMENTS.items():
                if f"def {name}(" in code:
                    handle = namespace[name].enqueue(*arguments)
                    drain(prelude["app"])
                    assert handle.info().state == "completed"
        finally:
            prelude["session"].close()
            prelude["engine"].dispose()
            for value in (prelude["app"], *namespace.values()):
                if isinstance(value, pgtasks.App):
                    value.close()


@pytest.mark.timeout(300)
def test_python_examples_type_check(tmp_path):
    """Each example becomes a function body, and a line marked `# error:` must be a type error."""
    header = (
        "# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls\n"
        "# mypy: allow-untyped-decorators, allow-any-generics\n"
        '# mypy: disable-error-code="empty-body, no-any-return"\n'
        f"from {PRELUDE.stem} import *\n"
        "async def example():\n"
    )
    (tmp_path / PRELUDE.name).write_text(PRELUDE.read_text())
    for page in set(PAGES) - set(TUTORIALS):
        for line_number, _, code in find_code_blocks(page, "python"):
            code = code.replace("# error:", "# type: ignore[arg-type]  #")
            code = re.sub(r"^(from shop\..*)", r"\1  # type: ignore", code, flags=re.MULTILINE)
            module = tmp_path / f"{page.stem.replace('-', '_')}_line_{line_number}.py"
            module.write_text(header + textwrap.indent(code, "    "))
    # In ROOT, mypy uses the project's settings and the cache that `make lint` has filled.
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_sql_examples_run(empty_database):
    """The examples on the schema page create the schema, so they run before the migration."""
    examples = [code for page in PAGES for _, _, code in find_code_blocks(page, "sql")]
    examples.sort(key=lambda code: not code.startswith("CREATE SCHEMA"))
    # Roles belong to the whole server, so their names are made unique.
    suffix = secrets.token_hex(6)
    roles = f"migrator_{suffix}, shop_{suffix}"
    with psycopg.connect(empty_database, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE migrator_{suffix}; CREATE ROLE shop_{suffix}")
        try:
            for code in examples:
                connection.execute(re.sub(r"\b(migrator|shop);", rf"\1_{suffix};", code))
                migrate(empty_database)
            names = connection.execute("SELECT name FROM pgtasks.tasks").fetchall()
        finally:
            connection.execute(f"DROP OWNED BY {roles} CASCADE; DROP ROLE {roles}")
    assert names == [("shop.tasks.send_receipt",)]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_to_files_and_headings():
    broken_links = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {link}")
    assert broken_links == []


def test_the_reference_names_every_export():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in pgtasks.__all__ if f"`{name}`" not in reference] == []
