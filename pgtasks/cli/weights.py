"""`pgtasks weight`."""

import click
from rich.console import RenderableType

from pgtasks.app import App
from pgtasks.cli.output import json_option, print_message, print_result, render_table
from pgtasks.cli.target import pass_app
from pgtasks.model.fairness import DEFAULT_WEIGHT


@click.group("weight")
def weight_group() -> None:
    """List and set the weights of fair keys."""


@weight_group.command("ls")
@pass_app
@json_option
def list_weights(app: App, as_json: bool) -> None:
    """List the fair keys whose weight is not 1."""
    print_result(app.inspector.list_fair_weights(), as_json, _render_weights)


@weight_group.command("set")
@click.argument("key")
@click.argument("weight", type=float)
@pass_app
def set_weight(app: App, key: str, weight: float) -> None:
    """Give a fair key a weight from 0.001 to 1000. Waiting tasks follow it too."""
    app.inspector.set_fair_weight(key, weight)
    print_message(f"Fair key {key!r} has weight {weight:g}.")


@weight_group.command("reset")
@click.argument("keys", nargs=-1, required=True)
@pass_app
def reset_weights(app: App, keys: tuple[str, ...]) -> None:
    """Return fair keys to the default weight of 1."""
    for key in keys:
        app.inspector.set_fair_weight(key, DEFAULT_WEIGHT)
        print_message(f"Fair key {key!r} has weight {DEFAULT_WEIGHT}.")


def _render_weights(weights: dict[str, float]) -> RenderableType:
    rows = ([key, f"{weight:g}"] for key, weight in weights.items())
    return render_table(["fair key", ">weight"], rows, "Every fair key has weight 1.")
