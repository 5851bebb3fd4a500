"""The keys and costs of a call's limits."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pgtasks.errors import InvalidOption
from pgtasks.model.keys import render_template
from pgtasks.model.options import Limit


class LimitRefusedError(InvalidOption):
    """A call's arguments give a cost that its limit cannot admit, or the same limit key twice."""


def render_limits(
    limits: tuple[Limit, ...], arguments: Mapping[str, Any], *, has_literal_keys: bool
) -> dict[str, int]:
    """Return the cost at each limit, by rendered key. Raises `InvalidOption`."""
    costs: dict[str, int] = {}
    for limit in limits:
        key = limit.key if has_literal_keys else render_template(limit.key, "limit", arguments)
        if key in costs:
            raise LimitRefusedError(
                f"two limits render the key {key!r:.200}: give each its own prefix, as in "
                "'from:{source}' and 'to:{target}'"
            )
        cost = limit.cost
        costs[key] = cost if isinstance(cost, int) else _render_cost(limit, cost, arguments)
    return costs


def remove_cost_template(limit: Limit) -> Limit:
    """Return `limit` with a cost of 1 in place of a template."""
    return dataclasses.replace(limit, cost=1) if isinstance(limit.cost, str) else limit


def _render_cost(limit: Limit, template: str, arguments: Mapping[str, Any]) -> int:
    text, cost = render_template(template, "Limit.cost", arguments), 0.0
    with suppress(ValueError):
        cost = float(text)
    if not (cost.is_integer() and cost >= 1):
        raise LimitRefusedError(
            f"the cost {template!r} of Limit({limit.key!r}) must give a positive integer, "
            f"not {text!r:.80}"
        )
    if message := limit.describe_excess_cost(int(cost)):
        raise LimitRefusedError(message)
    return int(cost)
