"""SQL fragments for the columns `deadline` and `start_deadline`.

`start_deadline` is the time at which `start_timeout` ends. The first start clears it.
"""

from string.templatelib import Template

# The key and the predicate of the indexes `tasks_deadline` and `tasks_deadline_by_queue`.
EXPIRES_AT = t"least(deadline, start_deadline)"
WAITS_WITH_DEADLINE = t"(deadline IS NOT NULL OR start_deadline IS NOT NULL) AND state < 'active'"


def compute_deadline(deadline: Template, created_at: Template, seconds: Template) -> Template:
    """Return an expression for the absolute `deadline`, or else `seconds` after `created_at`."""
    return t"coalesce({deadline}, {created_at} + {seconds} * interval '1 s')"


def compute_start_deadline(
    due_at: Template, created_at: Template, scheduled_for: Template, start_timeout: Template
) -> Template:
    """Return an expression for `start_deadline`. A schedule's run is due at its tick."""
    lateness = t"greatest({created_at} - {scheduled_for}, interval '0')"
    return t"{due_at} - {lateness} + {start_timeout} * interval '1 s'"
