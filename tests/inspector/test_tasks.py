import random

import msgspec
import pytest

import pgtasks
from pgtasks.errors import InvalidOption, TaskNotFound
from tests.support.running import run_burst_worker


def get_ids(tasks):
    return [task.id for task in tasks]


def test_get_returns_the_task_or_none(inspector, divide):
    handle = divide.enqueue(3)
    assert inspector.get(handle.id).args == {"by": 3}
    assert inspector.get(handle.id + 1) is None


def test_pages_go_newest_first_and_do_not_shift_when_tasks_arrive(inspector, seed):
    a, b, c, d = seed(4)
    first = inspector.tasks(limit=2)
    seed(3)
    second = inspector.tasks(limit=2, cursor=first.next_cursor)
    assert (get_ids(first), get_ids(second), second.next_cursor) == ([d, c], [b, a], None)


def test_random_filters_agree_with_a_plain_search(inspector, seed):
    random_generator = random.Random(7)
    choices = {
        "state": ["pending", "retry", "completed", "archived", "cancelled"],
        "queue": ["a", "b", "c"],
        "name": ["x", "y"],
        "schedule": ["s", "t"],
        "reason": ["error", "manual"],
        "error_class": ["", "KeyError", "OSError"],
    }
    rows = {}
    for _ in range(150):
        row = {field: random_generator.choice(values) for field, values in choices.items()}
        row["schedule"] = random_generator.choice([None, row["schedule"]])
        if row["state"] == "retry":
            row["error_class"] = "OSError"
        if row["state"] not in ("archived", "cancelled"):
            row["reason"] = None
        attempt = (
            random_generator.randint(1, 3)
            if row["error_class"]
            else int(row["state"] == "completed")
        )
        columns = {field: row[field] for field in choices if field != "error_class"}
        for id in seed(2, attempt=attempt, error=row["error_class"] or None, **columns):
            rows[id] = row | {"attempt": attempt}
    # These fill the most recent rows, so the search must use the indexes.
    seed(2100, "scheduled", queue="z", name="z")
    for _ in range(120):
        fields = random_generator.sample(sorted(choices), random_generator.randint(1, 3))
        filter = {
            field: random_generator.sample(choices[field], random_generator.randint(1, 2))
            for field in fields
        }
        filter.setdefault("state", choices["state"])
        min_attempts = random_generator.choice([0, 0, 1, 2])
        expected = [
            id
            for id, row in reversed(rows.items())
            if row["attempt"] >= min_attempts
            and all(row[f] in values for f, values in filter.items())
        ]
        first = inspector.tasks(limit=7, min_attempts=min_attempts, **filter)
        assert get_ids(first) == expected[:7], filter
        if len(expected) > 7:
            rest = inspector.tasks(
                limit=300, cursor=first.next_cursor, min_attempts=min_attempts, **filter
            )
            assert get_ids(rest) == expected[7:], filter
        assert inspector.count(min_attempts=min_attempts, **filter) == len(expected), filter


def test_filters_normalize_case_and_whitespace(inspector, seed):
    [archived], [pending] = seed(1, "archived", queue="it's 100%"), seed()
    assert get_ids(inspector.tasks(state=" Archived", reason="MANUAL")) == [archived]
    assert get_ids(inspector.tasks(queue="it's 100% ", name=None)) == [archived]
    assert get_ids(inspector.tasks(state=[pgtasks.State.PENDING, "pending"])) == [pending]
    assert get_ids(inspector.tasks(id=(archived, pending), state="pending")) == [pending]
    assert inspector.count(queue=["default", "default"]) == 1
    assert inspector.tasks(queue=[]) == inspector.tasks(state=[]) == []


def test_args_match_by_containment(app, inspector):
    expected = app.call("ship", order={"id": 7, "tags": ["a", "b"]}, rush=True).enqueue()
    app.call("ship", order={"id": 8}).enqueue()
    assert get_ids(inspector.tasks(args={"order": {"tags": ["b"]}})) == [expected.id]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"status": "pending"}, "unknown filter 'status'"),
        ({"state": "done"}, "no state 'done'; there are: scheduled"),
        ({"id": "7"}, "an integer"),
        ({"id": 2**63}, "an integer"),
        ({"queue": "a\0b"}, "printable"),
        ({"args": "{}"}, "must be a dict"),
        ({"limit": 1001}, "limit"),
        ({"cursor": "next"}, "cursor"),
    ],
)
def test_invalid_filters_are_rejected(arguments, message):
    with pytest.raises(InvalidOption, match=message):
        pgtasks.App().inspector.tasks(**arguments)


def test_a_listing_omits_large_values_and_names_them(app, inspector):
    @app.task(max_attempts=12, backoff=pgtasks.Constant(0))
    def echo(text: str) -> str:
        if pgtasks.current().attempt < 12 and len(text) > 1:
            raise ValueError(text)
        return text

    large, _ = echo.enqueue("x" * 100_000), echo.enqueue("y")
    run_burst_worker(app)
    small, listed = inspector.tasks()
    assert (small.args, small.result, small.omitted) == ({"text": "y"}, "y", [])
    assert (listed.args, listed.result) == (None, None)
    assert listed.omitted == ["args", "result", "errors"]
    assert listed.errors == large.info().errors[-1:]
    assert msgspec.json.decode(msgspec.json.encode(inspector.tasks()))[0]["state"] == "completed"


@pytest.fixture
def workflow_root_id(app, divide):
    @app.task(name="branch")
    def branch():
        pgtasks.current().gather("leaves", [divide.bind(n) for n in range(1, 6)])

    @app.task(name="root")
    def root():
        pgtasks.current().child("only", branch.bind())

    handle = root.enqueue()
    run_burst_worker(app)
    return handle.id


def test_a_tree_is_the_whole_workflow_from_any_member(inspector, workflow_root_id):
    [branch] = inspector.tasks(parent=workflow_root_id)
    leaves = get_ids(inspector.tasks(parent=branch.id))[::-1]
    tree = inspector.tree(leaves[2])
    assert tree == inspector.tree(workflow_root_id)
    assert (tree.name, tree.children[0].key) == ("root", "only")
    assert get_ids(tree.children[0].children) == leaves and len(leaves) == 5


def test_a_truncated_tree_keeps_the_task_and_counts_omitted_children(inspector, workflow_root_id):
    last = inspector.tasks(name="divide")[0].id
    [branch] = inspector.tree(last, limit=2).children
    assert (len(branch.children), branch.children[-1].id, branch.omitted) == (3, last, 2)
    with pytest.raises(TaskNotFound):
        inspector.tree(last + 100)


def test_failures_are_grouped_and_a_group_is_revived_in_one_action(inspector, seed):
    seed(30, "archived", error="KeyError")
    retrying = seed(2, "retry", error="KeyError")
    seed(3, "archived", error="OSError")
    seed(1, "archived")
    seed(1, "completed", error="KeyError")
    groups = inspector.failures()
    assert [(g.error_class, g.archived, g.retrying, g.capped) for g in groups] == [
        ("KeyError", 30, 2, False),
        ("OSError", 3, 0, False),
        ("", 1, 0, False),
    ]
    assert (groups[0].task_id, groups[0].message) == (retrying[-1], "number 2")
    assert [inspector.run(**group.filter) for group in groups] == [32, 3, 1]
    assert inspector.failures() == []


def test_tasks_with_a_retention_of_their_own_are_found_like_the_others(inspector, seed):
    options = {"retention": "1 year"}
    ids = seed(2, "completed", **options) + seed(1, "completed") + seed(1, "completed", **options)
    seed(1, "completed", queue="other", **options)
    assert [task.id for task in inspector.tasks(queue="default")] == ids[::-1]
    counts = [(queue.name, queue.counts["completed"]) for queue in inspector.queues()]
    assert counts == [("default", 4), ("other", 1)]
    assert inspector.count(name="job") == inspector.delete(state="completed") == 5
