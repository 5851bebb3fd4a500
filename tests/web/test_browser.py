"""Each page and action, in Chromium, against a running worker."""

import re
import threading

import pytest
from playwright.sync_api import expect

import pgtasks
from pgtasks.web import serve_in_background
from tests.support.waiting import wait_until
from tests.web.support import click_button, expect_flash_message, trigger_refresh


class Shop:
    def __init__(self, app):
        self.fixed = threading.Event()
        self.release = threading.Event()

        @app.task(name="add")
        def add(a: int, b: int = 0) -> int:
            return a + b

        @app.task(name="charge", max_attempts=1)
        def charge(note: str, timeout: bool = False):
            if not self.fixed.is_set():
                raise (TimeoutError if timeout else ValueError)(note)

        @app.task(name="export")
        def export():
            while not self.release.wait(0.02):
                pgtasks.current().ping({"done": 3, "total": 4})

        @app.task(name="order")
        def order():
            pgtasks.current().gather("parts", [add.bind(1), export.bind()])

        self.add, self.charge, self.export, self.order = add, charge, export, order
        self.delayed_add = add.using(delay=3600)


@pytest.fixture
def shop(app):
    shop = Shop(app)
    with app.worker(concurrency=3):
        yield shop
        shop.release.set()


def wait_for_state(state, *handles):
    wait_until(lambda: all(handle.info().state == state for handle in handles))


def test_the_overview_follows_a_queue_through_pause_and_resume(app, shop, page):
    shop.add.enqueue(1).result(20)
    wait_until(lambda: app.inspector.queue("default").processed_today)
    page.goto("/")
    expect(page.locator("section", has_text="Throughput")).to_contain_text("1 in all")
    click_button(page, "Pause default")
    expect_flash_message(page, "Paused the queue default")

    waiting = shop.add.enqueue(2)
    wait_until(
        lambda: trigger_refresh(page) or "have work: default" in page.inner_text("#findings")
    )
    trigger_refresh(page)
    expect(page.locator(".tile", has_text="Pending")).to_have_text("Pending 1")
    click_button(page, "Resume default")
    assert waiting.result(20) == 2


def test_the_url_filter_applies_to_pagination_and_bulk_actions(app, shop, page):
    app.enqueue_many(shop.delayed_add.using(queue="mail").bind(n) for n in range(60))
    other = shop.delayed_add.enqueue(0)
    page.goto("/tasks?state=scheduled")
    page.get_by_label("Queue", exact=True).fill("mail")
    click_button(page, "Filter")
    expect(page).to_have_url(re.compile(r"/tasks\?state=scheduled&queue=mail$"))
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody tr")).to_have_count(10)

    click_button(page, "Archive all")
    expect(page.locator("h1")).to_have_text("Archive 60 tasks?")
    assert app.inspector.count(state="archived") == 0
    click_button(page, "Yes, archive")
    expect_flash_message(page, "Archived 60 tasks")
    assert other.info().state == "scheduled"


def test_each_action_takes_only_the_selected_tasks(app, shop, page):
    handles = {verb: shop.delayed_add.enqueue(1) for verb in ("Run", "Archive", "Cancel", "Delete")}
    untouched = shop.delayed_add.enqueue(1)
    page.goto("/tasks")
    for verb, handle in handles.items():
        page.get_by_label(f"Select task {handle.id}", exact=True).check()
        click_button(page, verb)
        page.wait_for_load_state()
    click_button(page, "Yes, delete")
    expect_flash_message(page, "Deleted 1 task")
    wait_for_state("completed", handles["Run"])
    assert handles["Archive"].info().state == "archived"
    assert handles["Cancel"].info().state == "cancelled"
    assert app.inspector.get(handles["Delete"].id) is None
    assert untouched.info().state == "scheduled"


def test_a_refresh_keeps_the_selection_and_what_is_being_typed(app, shop, page):
    selected = shop.delayed_add.enqueue(1)
    page.goto("/tasks")
    page.get_by_label("Select this page").check()
    page.get_by_label("Name", exact=True).fill("half a na")
    app.enqueue_many(shop.delayed_add.bind(n) for n in range(60))
    trigger_refresh(page)
    trigger_refresh(page)
    expect(page.get_by_role("link", name="Scheduled")).to_contain_text("61")
    expect(page.locator(f"#task-{selected.id} input")).to_be_checked()
    expect(page.get_by_label("Name", exact=True)).to_have_value("half a na")
    expect(page.get_by_label("Name", exact=True)).to_be_focused()

    page.get_by_label("Select this page").uncheck()
    page.mouse.move(0, 0)
    trigger_refresh(page)
    ids = page.locator("tbody tr").evaluate_all("rows => rows.map(row => row.id)")
    assert ids == [f"task-{task.id}" for task in app.inspector.tasks()]


def test_one_group_of_failures_is_revived_after_a_confirmation(shop, page):
    declined = [shop.charge.enqueue("declined") for _ in range(2)]
    slow = shop.charge.enqueue("slow", timeout=True)
    wait_for_state("archived", *declined, slow)
    shop.fixed.set()
    page.goto("/failures")
    expect(page.locator("tbody tr")).to_have_count(2)
    click_button(page, "Revive charge ValueError")
    expect(page.locator("h1")).to_have_text("Revive 2 tasks?")
    click_button(page, "Yes, revive")
    expect_flash_message(page, "Queued 2 tasks")
    wait_for_state("completed", *declined)
    assert slow.info().state == "archived"

    page.goto(f"/tasks/{slow.id}")
    expect(page.locator("#timeline pre")).to_contain_text("raise (TimeoutError if timeout")
    click_button(page, "Revive")
    wait_for_state("completed", slow)


def test_a_task_page_updates_its_workflow_tree_and_progress(app, shop, page):
    parent = shop.order.enqueue()
    wait_until(lambda: any(task.progress for task in app.inspector.tasks(name="export")))
    page.goto(f"/tasks/{parent.id}")
    expect(page.locator("#timeline")).to_contain_text("of its children to end")
    page.locator("#workflow-tree").get_by_role("link", name="export").click()
    expect(page.locator("#progress")).to_contain_text("75%")

    shop.release.set()
    wait_for_state("completed", parent)
    trigger_refresh(page)
    expect(page.locator("#state")).to_have_text("completed")
    expect(page.locator("#workflow-tree .badge")).to_have_text(["completed"] * 3)


def test_a_schedule_is_triggered_paused_and_resumed(app, shop, page):
    name = "sums/yearly #1"
    app.inspector.put_schedule(name, shop.add.bind(2, 3), cron="@yearly")
    page.goto("/schedules")
    click_button(page, f"Trigger {name}")
    expect_flash_message(page, "Triggered")
    page.get_by_role("link", name=name).click()
    expect(page.locator("#upcoming li")).to_contain_text(["-01-01 00:00:00"] * 5)
    click_button(page, f"Pause {name}")
    expect_flash_message(page, "Paused")
    assert app.inspector.schedule(name).paused
    click_button(page, f"Resume {name}")
    expect_flash_message(page, "Resumed")
    assert not app.inspector.schedule(name).paused

    wait_until(lambda: app.inspector.count(state="completed"))
    trigger_refresh(page)
    page.locator("#history a").click()
    expect(page.locator("#result pre")).to_have_text("5")


def test_a_worker_is_scaled_and_quieted_and_its_task_cancelled(app, shop, page):
    running = shop.export.enqueue()
    wait_for_state("active", running)
    page.goto("/workers")
    page.get_by_label("Concurrency").fill("7")
    trigger_refresh(page)
    click_button(page, "Scale")
    expect_flash_message(page, "up to 7 tasks")
    click_button(page, "Quiet")
    click_button(page, "Yes, quiet")
    expect_flash_message(page, "claims no more")
    assert [(w.concurrency, w.status) for w in app.inspector.workers()] == [(7, "quiet")]

    page.get_by_role("link", name="export").click()
    click_button(page, "Cancel")
    wait_for_state("cancelled", running)


def test_keyboard_shortcuts_navigate_select_and_toggle(shop, page):
    older, newer = shop.delayed_add.enqueue(1), shop.delayed_add.enqueue(2)
    page.goto("/workers")
    page.keyboard.press("2")
    page.wait_for_url("**/tasks")
    page.keyboard.type("jjx")
    expect(page.locator(f"#task-{older.id} input")).to_be_checked()
    page.keyboard.press("Escape")
    expect(page.locator("tbody :checked")).to_have_count(0)

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.keyboard.type("tpk\n")
    page.wait_for_url(f"**/tasks/{newer.id}")
    assert page.evaluate(background) != light
    expect(page.locator("#live")).to_have_text("Paused")


def test_long_markup_is_escaped_and_fits_a_narrow_viewport(app, shop, page):
    text = '"><img id=injected src=x>' + "W" * 60
    failed = shop.charge.using(metadata={text: text}, lane=text).enqueue(text)
    app.inspector.put_schedule(text, app.call(text, note=text), cron="@yearly")
    app.inspector.trigger_schedule(text)
    wait_for_state("archived", failed)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("/tasks", "/failures", "/schedules", f"/tasks/{failed.id}", "/", "/workers"):
        page.goto(path)
        if path != "/workers":
            expect(page.locator("main")).to_contain_text(text)
        assert page.locator("#injected").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_a_stale_page_shows_a_warning_and_recovers(app, schema, page):
    page.goto("/workers")
    app.configure(schema="not_made_yet")
    page.clock.run_for(2000)
    expect(page.get_by_role("alert")).to_contain_text("The database is not ready")
    page.reload()
    expect(page.locator("h1")).to_have_text("The database is not ready")
    app.configure(schema=schema)
    trigger_refresh(page)
    expect(page.locator("h1")).to_have_text("Workers")


def test_signing_in_and_acting_work_without_javascript(app, shop, browser):
    handle = shop.delayed_add.enqueue(1)
    with serve_in_background(app, port=0, token="secret") as url:
        with browser.new_context(java_script_enabled=False) as context:
            page = context.new_page()
            page.goto(f"{url}/tasks")
            page.get_by_label("token").fill("secret")
            click_button(page, "Sign in")
            page.get_by_label(f"Select task {handle.id}").check()
            click_button(page, "Run")
            assert handle.result(20) == 1
