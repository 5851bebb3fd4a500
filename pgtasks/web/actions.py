"""The dashboard's actions. Each is a POST whose URL names its target."""

from collections.abc import Callable
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pgtasks.errors import InvalidOption
from pgtasks.formatting import describe_descendants, describe_unchanged_tasks, format_count
from pgtasks.inspector import ActionPreview, Inspector
from pgtasks.web import query, rendering, task_ids
from pgtasks.web.pages import get_inspector
from pgtasks.web.submissions import SubmissionCache

# Returns a flash message, or a confirmation page.
type Action = Callable[[Request, FormData], str | Response]

_PAST_TENSES = {"run": "Queued", "archive": "Archived", "cancel": "Cancelled", "delete": "Deleted"}
_EFFECTS = {
    "run": "Delayed tasks become due now. Archived and cancelled ones start over.",
    "archive": "They will not run, unless you revive them.",
    "cancel": "Running tasks are stopped, and children are cancelled with their parents.",
    "delete": "Their arguments, results and errors go too. This cannot be undone.",
    "quiet": "It finishes its running tasks, and claims no more until it is restarted.",
}


def apply_task_action(request: Request, form: FormData) -> str | Response:
    """Run, archive, cancel or delete the selected tasks, or those that a confirmation counted."""
    if (action := request.path_params["action"]) not in _PAST_TENSES:
        raise HTTPException(404)
    inspector, task_query = get_inspector(request), query.parse_query(request)
    matching = form.get("scope") == "matching"
    if not matching:
        # The filter still applies, which skips a task that changed state after its selection.
        task_query["id"] = [str(id) for id in form.getlist("id")]
        if not task_query["id"]:
            raise InvalidOption("no task is selected: select at least one")
    filter: dict[str, Any] = query.build_filter(request, task_query)
    is_confirmed = "counted_ids" in form
    ids = task_ids.decode_ids(str(form["counted_ids"])) if is_confirmed else None
    preview = inspector.preview_action(action, ids, **filter)
    if not preview.ids:
        return f"Nothing changed: there was no task to {action}."
    descendant_limit = query.parse_integer(form.get("descendant_count", 0), "descendant_count")
    needs_confirmation = not is_confirmed and (matching or action == "delete")
    if needs_confirmation or preview.descendant_count > descendant_limit:
        return _confirm_task_action(request, form, action, task_query, preview)
    report = inspector.apply_action(action, ids or filter["id"], **filter)
    summary = f"{_PAST_TENSES[action]} {format_count(report.changed_count, 'task')}."
    unchanged = describe_unchanged_tasks(action, report)
    return " ".join([summary if report.changed_count else "Nothing changed.", *unchanged])


def _confirm_task_action(
    request: Request, form: FormData, action: str, task_query: query.Query, preview: ActionPreview
) -> Response:
    """Ask about the tasks of `preview`, or about the oldest ones if their ids overflow a form."""
    ids = preview.ids[: task_ids.MAX_ID_COUNT]
    while len(encoded_ids := task_ids.encode_ids(ids)) > task_ids.MAX_ENCODED_LENGTH:
        ids = ids[: len(ids) // 2]
    tasks = format_count(len(preview.ids), "task")
    if len(ids) < len(preview.ids):
        tasks = f"the oldest {len(ids):,} of {tasks}"
    is_revival = action == "run" and "revive" in form
    return _render_confirmation(
        request,
        form,
        verb="revive" if is_revival else action,
        subject=tasks,
        effect=_EFFECTS[action],
        filter=task_query,
        warning=describe_descendants(action, preview),
        fields={"counted_ids": encoded_ids, "descendant_count": preview.descendant_count},
    )


def _bind_name(method: Callable[[Inspector, str], None], message: str) -> Action:
    """Return an action that calls `method` with the `name` query parameter."""

    def action(request: Request, form: FormData) -> str:
        method(get_inspector(request), name := request.query_params.get("name", ""))
        return f"{message} {name}."

    return action


def trigger_schedule(request: Request, form: FormData) -> str:
    """Enqueue an extra run of the schedule in the `name` query parameter."""
    inspector, name = get_inspector(request), request.query_params.get("name", "")
    if request.app.state.redact is not None and inspector.schedule(name).task is None:
        # The inspector's message has the decoding error, which may quote an argument.
        raise InvalidOption(f"schedule {name!r} is corrupt, so define it again")
    return f"Triggered {name} as task {inspector.trigger_schedule(name)}."


def quiet_worker(request: Request, form: FormData) -> str | Response:
    """Make the worker in the path stop claiming, after a confirmation page."""
    if "confirmed" not in form:
        return _render_confirmation(
            request,
            form,
            verb="quiet",
            subject="this worker",
            effect=_EFFECTS["quiet"],
            fields={"confirmed": "yes"},
        )
    get_inspector(request).quiet(_parse_worker_id(request))
    return "The worker claims no more tasks."


def scale_worker(request: Request, form: FormData) -> str:
    """Set the concurrency of the worker in the path to the form's `concurrency`."""
    concurrency = query.parse_integer(form.get("concurrency", ""), "concurrency")
    get_inspector(request).scale(_parse_worker_id(request), concurrency)
    return f"The worker now runs up to {format_count(concurrency, 'task')} at a time."


def _parse_worker_id(request: Request) -> int:
    return query.parse_integer(request.path_params["id"], "the worker id")


def _render_confirmation(
    request: Request, form: FormData, *, fields: dict[str, object], **context: Any
) -> Response:
    """Render a page that submits `form` again, with `fields` added or replaced."""
    replaced = {*fields, "page_id"}
    kept = [(name, value) for name, value in form.multi_items() if name not in replaced]
    return rendering.render_page(
        request,
        "confirm.html",
        fields=[*kept, *fields.items()],
        back=rendering.get_return_url(request, form, "back"),
        **context,
    )


def _run_once(action: Action, request: Request, form: FormData) -> str | Response:
    """Run `action`, unless the same page has just submitted the same form."""
    if "page_id" not in form:
        return action(request, form)
    submissions: SubmissionCache[str | Response] = request.app.state.submissions
    key = (str(request.url), *form.multi_items())
    return submissions.run_once(key, lambda: action(request, form))


def _create_route(path: str, action: Action) -> Route:
    async def endpoint(request: Request) -> Response:
        async with request.form(max_files=0) as form:
            result = await run_in_threadpool(_run_once, action, request, form)
        if isinstance(result, Response):
            return result
        url = rendering.get_return_url(request, form, "then")
        return rendering.redirect_with_message(request, url, result)

    return Route(f"/actions{path}", endpoint, methods=["POST"])


_ACTIONS: dict[str, Action] = {
    "/tasks/{action}": apply_task_action,
    "/queue/pause": _bind_name(Inspector.pause, "Paused the queue"),
    "/queue/resume": _bind_name(Inspector.resume, "Resumed the queue"),
    "/schedule/pause": _bind_name(Inspector.pause_schedule, "Paused the schedule"),
    "/schedule/resume": _bind_name(Inspector.resume_schedule, "Resumed the schedule"),
    "/schedule/trigger": trigger_schedule,
    "/workers/{id}/quiet": quiet_worker,
    "/workers/{id}/scale": scale_worker,
}
ROUTES = [_create_route(path, action) for path, action in _ACTIONS.items()]
