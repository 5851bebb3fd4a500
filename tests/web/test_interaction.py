"""Back, Enter, double clicks and refreshes in Chromium never redirect or repeat an action."""

import re
import time

import pytest
from playwright.sync_api import expect

from pgtasks.web import serve_in_background
from tests.support.waiting import wait_until
from tests.web.support import click_button, expect_flash_message, trigger_refresh

DOUBLE_CLICK_INTERVALS_MS = [100, 200, 350]


def enqueue_delayed(app, count):
    return app.enqueue_many(app.call("send").using(delay=3600) for _ in range(count))


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def double_click(page, name, interval_ms):
    """Click twice at the button's position, whatever is there by the second click."""
    get_button(page, name).hover()
    session = page.context.new_cdp_session(page)
    box = get_button(page, name).bounding_box()
    event = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2, "button": "left"}
    start = time.monotonic()
    for click_count in (1, 2):
        time.sleep(max(0, start + (click_count - 1) * interval_ms / 1000 - time.monotonic()))
        for type in ("mousePressed", "mouseReleased"):
            session.send(
                "Input.dispatchMouseEvent", event | {"type": type, "clickCount": click_count}
            )
    expect(page.get_by_role("status")).to_be_visible()
    return box


def test_back_does_not_move_the_selection_to_other_tasks(app, page):
    selected, *_ = enqueue_delayed(app, 3)
    page.goto("/tasks")
    page.get_by_label(f"Select task {selected.id}").check()
    page.locator("[data-row]").first.click()
    page.wait_for_url("**/tasks/*")
    enqueue_delayed(app, 5)
    page.go_back()
    trigger_refresh(page)
    checked = page.locator("tbody :checked").evaluate_all("all => all.map(box => box.value)")
    assert checked in ([], [str(selected.id)])


def test_enter_on_a_checkbox_does_nothing(app, page):
    (handle,) = enqueue_delayed(app, 1)
    page.goto("/tasks?state=scheduled")
    page.get_by_label(f"Select task {handle.id}").check()
    page.get_by_label(f"Select task {handle.id}").press("Enter")
    page.get_by_label("Select this page").press("Enter")
    assert handle.info().state == "scheduled"
    click_button(page, "Archive")
    expect_flash_message(page, "Archived 1 task")


@pytest.mark.parametrize("interval_ms", DOUBLE_CLICK_INTERVALS_MS)
def test_a_double_click_triggers_one_schedule_once(app, page, interval_ms):
    for name in "abc":
        app.inspector.put_schedule(name, app.call(name), cron="@yearly", overlap=True)
    page.goto("/schedules")
    box = double_click(page, "Trigger b", interval_ms)
    expect_flash_message(page, "Triggered b")
    assert get_button(page, "Trigger b").bounding_box() == box
    assert [task.name for task in app.inspector.tasks()] == ["b"]


@pytest.mark.parametrize("interval_ms", DOUBLE_CLICK_INTERVALS_MS)
def test_a_double_click_pauses_one_queue(app, page, interval_ms):
    app.enqueue_many(app.call("send").using(queue=queue) for queue in "abcdef")
    page.goto("/")
    expect(page.locator("#findings")).to_contain_text("No worker serves")
    box = double_click(page, "Pause f", interval_ms)
    expect_flash_message(page, "Paused the queue f")
    wait_until(lambda: trigger_refresh(page) or "have work: f" in page.inner_text("#findings"))
    assert get_button(page, "Resume f").bounding_box()["y"] == pytest.approx(box["y"], abs=1)
    assert [queue.name for queue in app.inspector.queues() if queue.paused] == ["f"]


@pytest.mark.parametrize("interval_ms", DOUBLE_CLICK_INTERVALS_MS)
def test_a_double_click_on_a_confirmation_reports_the_deletion(app, page, interval_ms):
    enqueue_delayed(app, 900)
    page.goto("/tasks?name=send")
    click_button(page, "Delete all")
    double_click(page, "Yes, delete", interval_ms)
    assert page.get_by_role("status").inner_text() == "Deleted 900 tasks."


def test_a_refresh_moves_no_row_under_the_pointer(app, page):
    app.inspector.put_schedule("b", app.call("b"), cron="@yearly")
    page.goto("/schedules")
    get_button(page, "Trigger b").hover()
    box = get_button(page, "Trigger b").bounding_box()
    app.inspector.put_schedule("a", app.call("a"), cron="@yearly")
    trigger_refresh(page)
    assert get_button(page, "Trigger b").bounding_box() == box
    expect(page.locator("#live")).to_have_text("Held")

    page.mouse.move(0, 0)
    trigger_refresh(page)
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.locator("#live")).to_have_text("Live")


def test_a_refresh_does_not_replace_the_button_under_the_pointer(app, page):
    (handle,) = enqueue_delayed(app, 1)
    page.goto(f"/tasks/{handle.id}")
    get_button(page, "Cancel").hover()
    app.inspector.archive(id=handle.id)
    trigger_refresh(page)
    expect(page.locator("#state")).to_have_text("archived")
    assert page.locator("button:hover").inner_text() == "Cancel"


@pytest.mark.parametrize("path", ["/tasks", "/tasks?name=send"])
def test_selecting_a_task_moves_no_row_on_a_phone(app, page, path):
    enqueue_delayed(app, 1)
    page.set_viewport_size({"width": 360, "height": 900})
    page.goto(path)
    checkbox = page.get_by_label("Select task 1")
    box = checkbox.bounding_box()
    checkbox.check()
    assert checkbox.bounding_box() == box


def test_the_header_says_when_selected_text_holds_the_page(page):
    page.goto("/workers")
    page.locator("h1").select_text()
    wait_until(lambda: page.clock.fast_forward(60_000) or page.inner_text("#live") == "Held")


def test_a_message_expires_and_an_outage_stays_in_view(app, page):
    enqueue_delayed(app, 50)
    page.goto("/")
    click_button(page, "Pause default")
    expect_flash_message(page, "Paused")
    page.clock.fast_forward(60_000)
    expect(page.get_by_role("status")).to_have_count(0)

    page.goto("/tasks")
    page.locator("tbody tr").last.scroll_into_view_if_needed()
    app.configure(schema="not_made_yet")
    page.clock.run_for(2000)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("#live")).to_have_text("Stale")


def test_signing_in_after_a_refused_action_returns_to_the_page(app, browser):
    (handle,) = enqueue_delayed(app, 1)
    with serve_in_background(app, port=0, token="secret") as url, browser.new_context() as context:
        page = context.new_page()

        def sign_in():
            page.get_by_label("token").fill("secret")
            click_button(page, "Sign in")
            assert page.locator("h1").inner_text() == f"send #{handle.id}"

        page.goto(f"{url}/tasks/{handle.id}")
        sign_in()
        context.clear_cookies()
        click_button(page, "Cancel")
        sign_in()
        assert handle.info().state == "scheduled"

        click_button(page, "Sign out")
        expect(page).to_have_title(re.compile("Sign in"))
        assert context.cookies() == []
