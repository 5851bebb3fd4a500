"""Logging is configured once in a process, so most of these tests start one."""

import gc
import json
import logging
import traceback
import weakref

import pytest

from pgtasks.testing import drain
from tests.support.examples import run_python

APP = """
import configparser, logging, logging.config, os, sys
from pgtasks import App

app = App(os.environ["URL"], schema=os.environ["SCHEMA"])

def configure_dict(logger_name, level):
    logging.config.dictConfig({{
        "version": 1,
        "formatters": {{"app": {{"format": "APP %(message)s"}}}},
        "handlers": {{"console": {{"class": "logging.StreamHandler", "formatter": "app"}}}},
        "loggers": {{logger_name: {{"handlers": ["console"], "level": level}}}},
    }})

def configure_file():
    parser = configparser.RawConfigParser()
    parser.read_dict({{
        "loggers": {{"keys": "root"}},
        "handlers": {{"keys": "console"}},
        "formatters": {{"keys": "app"}},
        "logger_root": {{"level": "WARNING", "handlers": "console"}},
        "handler_console": {{"class": "StreamHandler", "formatter": "app"}},
        "formatter_app": {{"format": "APP %(message)s"}},
    }})
    logging.config.fileConfig(parser)

{on_import}

@app.lifespan
def configure():
    {in_lifespan}
    yield

@app.task(name="succeed")
def succeed(): ...

@app.task(name="charge", max_attempts=1, isolated={isolated})
def charge():
    logging.getLogger("shop").error("charging")
    raise ValueError("card declined")

if __name__ == "__main__":
    app.worker(burst=True).run()
"""


@pytest.fixture
def run_worker(app, url, schema, tmp_path):
    """A function that runs one task that succeeds and one that fails, and returns the log."""

    def run(*flags, on_import="", in_lifespan="", isolated=False, in_process=False):
        source = APP.format(on_import=on_import, in_lifespan=in_lifespan, isolated=isolated)
        (tmp_path / "shop.py").write_text(source)
        app.enqueue_many([app.call("succeed"), app.call("charge")])
        command = ["-m", "pgtasks", "worker", "--app", "shop:app", "--burst", *flags]
        log = run_python(tmp_path, *["shop.py"] if in_process else command, URL=url, SCHEMA=schema)
        assert log.count("charge #2 archived (error): ValueError: card declined") == 1, log
        assert log.count("Traceback (most recent call last)") == 1, log
        assert log.count(", in charge") == 1, log
        return log

    return run


@pytest.mark.parametrize(
    "configuration",
    [
        {"on_import": "configure_dict('', 'WARNING')"},
        {"on_import": "configure_dict('pgtasks', 'WARNING')"},
        {"in_lifespan": "configure_dict('pgtasks', 'WARNING')"},
        {"in_lifespan": "logging.basicConfig(level='ERROR', format='APP %(message)s')"},
        {"in_lifespan": "configure_file()", "in_process": True},
    ],
    ids=str,
)
def test_the_apps_handler_and_level_are_used(run_worker, configuration):
    log = run_worker(**configuration)
    assert "APP charge #2 archived" in log
    assert "completed" not in log


def test_the_log_level_flag_overrides_the_apps_level(run_worker):
    log = run_worker("--log-level", "info", in_lifespan="configure_dict('pgtasks', 'ERROR')")
    assert "APP succeed #1 completed" in log


def test_a_record_that_the_app_handles_is_not_repeated_by_an_isolated_process(run_worker):
    log = run_worker(on_import="configure_dict('shop', 'INFO')", isolated=True)
    assert log.count("charging") == log.count("APP charging") == 1
    assert "succeed #1 completed" in log


def test_a_root_level_call_in_a_lifespan_keeps_the_log_format(run_worker):
    log = run_worker("--log-format", "json", in_lifespan="logging.debug('starting')")
    assert "charging" in [json.loads(line)["message"] for line in log.splitlines()]


def test_an_in_process_worker_logs_a_failure_without_any_configuration(run_worker):
    assert "completed" not in run_worker(in_process=True)


def test_a_record_has_the_escaped_traceback_and_none_of_the_handlers_variables(app, caplog):
    class Payload: ...

    references = []

    @app.task(name="charge", max_attempts=1)
    def charge():
        references.append(weakref.ref(payload := Payload()))
        raise ValueError(f"declined\nERROR \x1b[0m {payload}")

    charge.enqueue()
    drain(app, raise_errors=False)
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    message, *lines = logging.Formatter().format(record).split("\n")
    assert message.startswith("charge #1 archived (error): ValueError")
    assert lines
    assert all(line.startswith("    ") and line.isprintable() for line in lines)
    assert ", in charge" in "".join(traceback.format_exception(*record.exc_info))
    gc.collect()
    assert references[0]() is None
