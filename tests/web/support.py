import html
import re

import httpx2
from playwright.sync_api import expect

from tests.support.waiting import wait_until

PAGES = ("/", "/tasks", "/failures", "/schedules", "/workers")


def create_client(url, **settings):
    return httpx2.Client(
        base_url=url,
        headers={"Origin": url},
        follow_redirects=True,
        timeout=30,
        trust_env=False,
        verify=False,  # plain HTTP, and loading certificates is slow
        **settings,
    )


def extract_text(response):
    """Return the page's text without its markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def extract_task_ids(response):
    return [int(id) for id in re.findall(r'<tr id="task-(\d+)"', response.text)]


def submit_confirmation(client, page):
    """Submit the form of the confirmation `page`."""
    fields = {}
    for name, value in re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text):
        fields.setdefault(name, []).append(html.unescape(value))
    return client.post(page.url, data=fields)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def expect_flash_message(page, message):
    expect(page.get_by_role("status")).to_contain_text(message)


def trigger_refresh(page):
    """Advance the page's clock until the page has refreshed."""
    count = "Number(document.documentElement.dataset.refreshes ?? 0)"
    before = page.evaluate(count)
    wait_until(lambda: page.clock.fast_forward(60_000) or page.evaluate(count) > before)
