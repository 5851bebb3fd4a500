"""Arguments that only a task's own serializer can encode."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

from pgtasks.testing import drain

PRINT_IDENTIFIERS = """
import pickle, types
from pgtasks import App
from pgtasks.client.checksums import encode_argument_checksums

app, names = App(), {"eu", "us", "asia", "africa", "oceania"}
task = app.task(name="pickled", serializer=pickle, unique=True)(lambda value: None)
for value in (names, types.SimpleNamespace(groups=[{frozenset(names), "all"}])):
    call = task.bind(value)
    print(task.definition.codec.canonicalize_args((value,), {}))
    print(encode_argument_checksums(call).partition(",")[2])
    print(app.build_schedule("job", call, {"every": 1}).fingerprint)
"""


def test_keys_checksums_and_fingerprints_do_not_depend_on_the_hash_seed():
    command = [sys.executable, "-c", PRINT_IDENTIFIERS]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}).split()
        for seed in "12"
    )
    assert first == second


def test_only_equal_values_are_duplicates(app):
    task = app.task(name="pickled", serializer=pickle, unique=True)(lambda value: None)
    cycle = [{1}]
    cycle.append(cycle)
    sets = [{0, 8}, {8, 0}, {0, 9}]
    values = [*(SimpleNamespace(ids=ids) for ids in sets), cycle, cycle]
    assert [task.enqueue(value).created for value in values] == [True, False, True, True, False]
    assert len(drain(app)) == 3
