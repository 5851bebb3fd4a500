"""The dashboard's pages. They use only bounded inspector queries, whatever the table's size."""

from typing import Any, cast

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pgtasks.dao.tasks.actions import ACCEPTED_STATES
from pgtasks.errors import InvalidOption, InvalidValue, QueueNotFound
from pgtasks.inspector import FailureGroup, Inspector, Page, QueueInfo
from pgtasks.inspector.inspector import create_not_found_error
from pgtasks.model.task import Reason, State
from pgtasks.web import charts, query
from pgtasks.web.redaction import HIDDEN, Redactor
from pgtasks.web.rendering import get_flash_message, render_page

# In the order in which a task passes through them.
STATES = [
    State.SCHEDULED,
    State.PENDING,
    State.BLOCKED,
    State.ACTIVE,
    State.RETRY,
    State.COMPLETED,
    State.ARCHIVED,
    State.CANCELLED,
]
_PERIOD_DAYS = {"week": 7, "month": 30}
# Each row's history costs one query, so longer tables omit it.
_MAX_ROWS_WITH_HISTORY = 20
_MAX_FAILURE_GROUPS = 100


def get_inspector(request: Request) -> Inspector:
    """Return the inspector of the dashboard that serves `request`."""
    return cast(Inspector, request.app.state.app.inspector)


def _create_redactor(request: Request) -> Redactor:
    return Redactor(request.app.state.redact, request.app.state.app.db)


def show_overview(request: Request) -> Response:
    """Show the counts and charts of all queues, or of the `queue` query parameter."""
    inspector = get_inspector(request)
    queue = request.query_params.get("queue") or None
    period = request.query_params.get("period", "")
    if days := _PERIOD_DAYS.get(period):
        points, time_format = inspector.history(queue, days), "%b %d"
    else:
        points, time_format = inspector.history_by_minute(queue), "%H:%M"
    status = 200
    try:
        queues = [inspector.queue(queue)] if queue else inspector.queues()
    except QueueNotFound:
        # An empty queue ceases to exist when it is resumed, which returns to its page.
        queues, status = [], 200 if get_flash_message(request) else 404
    sparklines = {
        # Omits the current, incomplete minute, which would make every line end in a drop.
        item.name: charts.build_sparkline(inspector.history_by_minute(item.name, 31)[:-1])
        for item in (queues if len(queues) <= _MAX_ROWS_WITH_HISTORY else [])
    }
    return render_page(
        request,
        "overview.html",
        status=status,
        queue=queue,
        queues=queues,
        totals=_sum_state_counts(queues),
        sparklines=sparklines,
        period=period if days else None,
        charts=charts.build_overview_charts(points, time_format),
        processed=sum(point.processed for point in points),
        failed=sum(point.failed for point in points),
        latest=next((point for point in reversed(points) if point.run), None),
    )


def show_findings(request: Request) -> Response:
    """Show the diagnostics, which the overview fetches separately because they may be slow."""
    findings = map(_create_redactor(request).redact_finding, get_inspector(request).diagnose())
    return render_page(request, "findings.html", findings=list(findings))


def show_tasks(request: Request) -> Response:
    """Show one page of the tasks that match the URL's filter. An invalid filter gives 400."""
    inspector, task_query = get_inspector(request), query.parse_query(request)
    cursor = request.query_params.get("cursor") or None
    page, filter_error = Page(), None
    try:
        cursor_id = None if cursor is None else query.parse_integer(cursor, "cursor")
        page = inspector.tasks(cursor=cursor_id, **query.build_filter(request, task_query))
    except (InvalidOption, InvalidValue) as error:
        filter_error = str(error)
    queues = inspector.queues()
    selected_queues = [item for item in queues if item.name in task_query.get("queue", [item.name])]
    # Only queues have cheap counts, and they would mislead beside any other filter.
    has_counts = task_query.keys() <= {"state", "queue"}
    states = task_query.get("state", STATES)
    return render_page(
        request,
        "tasks.html",
        status=400 if filter_error else 200,
        filter_error=filter_error,
        query=task_query,
        tasks=list(map(_create_redactor(request).redact_task, page)),
        cursor=cursor,
        next_cursor=page.next_cursor,
        states=STATES,
        reasons=list(Reason),
        totals=_sum_state_counts(selected_queues) if has_counts else None,
        queues=[item.name for item in queues],
        names=sorted({*request.app.state.app.handlers, *(task.name for task in page)}),
        actions=[
            name for name, accepted in ACCEPTED_STATES.items() if accepted.intersection(states)
        ],
    )


def show_task(request: Request) -> Response:
    """Show the task whose id is in the path."""
    inspector, id = get_inspector(request), query.parse_integer(request.path_params["id"], "id")
    if (info := inspector.get(id)) is None:
        raise create_not_found_error(id)
    workflow_tree = inspector.tree(info.id)
    return render_page(
        request,
        "task.html",
        task=_create_redactor(request).redact_task(info),
        requested_id=id,
        workflow_tree=workflow_tree if workflow_tree.children or workflow_tree.omitted else None,
        actions=[name for name, accepted in ACCEPTED_STATES.items() if info.state in accepted],
    )


def show_failures(request: Request) -> Response:
    """Show archived and retrying tasks, grouped by name and last error class."""
    inspector, redactor = get_inspector(request), _create_redactor(request)

    def redact_group(group: FailureGroup) -> FailureGroup:
        newest = inspector.get(group.task_id)
        errors = redactor.redact_task(newest).errors if newest else []
        return replace(group, message=errors[-1].message if errors else group.message and HIDDEN)

    groups = inspector.failures(limit=_MAX_FAILURE_GROUPS)
    return render_page(
        request,
        "failures.html",
        groups=list(map(redact_group, groups)) if redactor else groups,
        has_more=len(groups) == _MAX_FAILURE_GROUPS,
        no_error=query.NO_ERROR,
    )


def show_schedule(request: Request, name: str) -> Response:
    """Show the schedule `name` with its next runs and history."""
    inspector = get_inspector(request)
    info = _create_redactor(request).redact_schedule(inspector.schedule(name))
    upcoming = inspector.next_runs(name) if info.task else []
    runs = inspector.schedule_history(name)
    return render_page(request, "schedule.html", schedule=info, upcoming=upcoming, runs=runs)


def show_schedules(request: Request) -> Response:
    """Show all schedules, or the one in the `name` query parameter."""
    # In the query, because a path would not keep the slashes and dots of a name.
    if name := request.query_params.get("name"):
        return show_schedule(request, name)
    inspector = get_inspector(request)
    schedules = list(map(_create_redactor(request).redact_schedule, inspector.schedules()))
    recent = {
        item.name: inspector.schedule_history(item.name)[:10]
        for item in (schedules if len(schedules) <= _MAX_ROWS_WITH_HISTORY else [])
    }
    return render_page(request, "schedules.html", schedules=schedules, recent=recent)


def show_workers(request: Request) -> Response:
    """Show the workers and their running tasks."""
    return render_page(request, "workers.html", workers=get_inspector(request).workers())


def _sum_state_counts(queues: list[QueueInfo]) -> dict[State, dict[str, Any]]:
    return {
        state: {
            "count": sum(queue.counts[state] for queue in queues),
            "capped": any(state in queue.capped for queue in queues),
        }
        for state in State
    }


ROUTES = [
    Route("/", show_overview),
    Route("/findings", show_findings),
    Route("/tasks", show_tasks),
    Route("/tasks/{id}", show_task),
    Route("/failures", show_failures),
    Route("/schedules", show_schedules),
    Route("/workers", show_workers),
]
