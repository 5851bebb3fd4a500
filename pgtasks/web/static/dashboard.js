// Every page works without this file. It adds refreshing, selection, themes and shortcuts.
"use strict";

const REFRESH_INTERVAL_MS = 2000;
const FINDINGS_INTERVAL_MS = 10000;
const MAX_REFRESH_DELAY_MS = 60000;
const SLOW_RESPONSE_TIMEOUT_MS = 10000;
const MESSAGE_TIMEOUT_MS = 10000;
const DOUBLE_CLICK_MS = 500;
// How long after its last movement the pointer counts as heading for a control.
const POINTER_IDLE_MS = 3000;
const root = document.documentElement;
const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];
const getCheckboxes = () => $$("input[type=checkbox][name=id]");
// Not `node.id`, which on a form is the field of that name.
const getId = (node) => node?.getAttribute?.("id") ?? null;

// Before the first paint, so that the other theme never flashes.
root.dataset.theme = localStorage.getItem("pgtasks-theme") ?? "";
let paused = sessionStorage.getItem("pgtasks-paused") === "true";
let pointerDown = false;
let pointerMovedAt = -Infinity;
let pointerType = "mouse";
let submitting = false;
// The parts of the page whose update is being withheld.
const held = { page: false, findings: false };
let pendingFindings = null;
root.classList.add("js");

// Updates `target` in place to match `source`, preserving focus, input, scrolling and open details.
function morphNode(target, source) {
  if (target.nodeName !== source.nodeName || getId(target) !== getId(source)) return target.replaceWith(source);
  if (target.nodeType !== Node.ELEMENT_NODE) {
    if (target.nodeValue !== source.nodeValue) target.nodeValue = source.nodeValue;
    return;
  }
  if (target.hasAttribute("data-preserve")) return;
  if (isFrozen(target, source)) {
    held.page = true;
    return;
  }
  for (const name of new Set([...target.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (name === "open" || value === target.getAttribute(name)) continue;
    if (value === null) target.removeAttribute(name);
    else target.setAttribute(name, value);
  }
  morphChildren(target, source);
}

function morphChildren(target, source) {
  const children = [...source.childNodes];
  const ids = new Set(children.map(getId));
  for (const child of [...target.children]) if (getId(child) && !ids.has(getId(child))) child.remove();
  children.forEach((child, index) => {
    const id = getId(child);
    const match = id && [...target.children].find((other) => getId(other) === id);
    const current = target.childNodes[index] ?? null;
    if (match && match !== current) target.insertBefore(match, current);
    if (match || (current && !id && !getId(current))) morphNode(match || current, child);
    else target.insertBefore(child, current);
  });
  while (target.childNodes.length > children.length) target.lastChild.remove();
}

// Returns the control under the pointer, or the part of a list that the pointer is moving over.
function getPointerTarget() {
  // The page has just loaded under the pointer, which the browser has not yet hit-tested.
  if (root.matches(".debouncing") && $("#message")) return $("[data-freeze]");
  const isMoving = Date.now() - pointerMovedAt < POINTER_IDLE_MS;
  // After a tap, :hover stays on the element.
  if (pointerType === "touch" && !isMoving) return null;
  const selector = isMoving ? "[data-freeze]:hover" : "[data-freeze]:has(:is(a, button, input):hover)";
  return $(selector);
}

// Runs `update`, and scrolls by the distance that it moved the pointer's target.
// Returns whether the target is where it was.
function keepUnderPointer(update) {
  const target = getPointerTarget();
  const top = target?.getBoundingClientRect().top;
  update();
  if (!target?.isConnected) return true;
  scrollBy(0, target.getBoundingClientRect().top - top);
  return Math.abs(target.getBoundingClientRect().top - top) <= 1;
}

// Lists what determines the position and the effect of the controls in `element`.
function describeLayout(element) {
  const parts = [...element.querySelectorAll("[id], form, .clip")];
  return parts.map((part) => getId(part) ?? part.getAttribute("action")).join();
}

// While a region is in use, it takes only updates that leave its rows and buttons as they are.
function isFrozen(element, source) {
  if (!element.matches("[data-freeze]")) return false;
  if (element.querySelector(":checked")) return true;
  const inUse = element === getPointerTarget() || element.querySelector(":is(a, button, tbody input):focus-visible");
  return inUse && describeLayout(element) !== describeLayout(source);
}

async function fetchPage(url) {
  const response = await fetch(url, { headers: { "X-Refresh": "1" }, redirect: "error" });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok && response.status !== 404) {
    throw new Error(page.querySelector("h1")?.textContent ?? response.statusText);
  }
  return page;
}

function showStaleWarning(cause) {
  $("#stale").textContent = `${cause}. This page is out of date, and keeps trying.`;
  $("#stale").hidden = false;
  showStatus();
}

async function refreshPage() {
  const warningTimer = setTimeout(showStaleWarning, SLOW_RESPONSE_TIMEOUT_MS, "The dashboard is slow to answer");
  try {
    const page = await fetchPage(location.href);
    $("#stale").hidden = true;
    if (paused || submitting) return;
    held.page = pointerDown || !getSelection().isCollapsed;
    if (held.page) return;
    keepUnderPointer(() => morphNode($("main"), page.querySelector("main")));
    showFindings();
    document.title = page.title;
    showSelection();
    root.dataset.refreshes = Number(root.dataset.refreshes ?? 0) + 1;
  } catch (error) {
    showStaleWarning(error instanceof TypeError ? "The dashboard does not answer" : error.message);
  } finally {
    clearTimeout(warningTimer);
    showStatus();
  }
}

async function refreshFindings() {
  const panel = $("#findings");
  if (!panel) return;
  // The page's own refresh reports a failure.
  const page = await fetchPage(panel.dataset.source).catch(() => null);
  if (page && !submitting) {
    pendingFindings = page.body;
    showFindings();
  }
}

// The findings are above the queues, so they wait if scrolling cannot offset their new height.
function showFindings() {
  const panel = $("#findings");
  if (!panel || !pendingFindings) return;
  const previous = panel.cloneNode(true);
  const scrollTop = scrollY;
  held.findings = !keepUnderPointer(() => morphChildren(panel, pendingFindings.cloneNode(true)));
  if (held.findings) {
    morphChildren(panel, previous);
    scrollTo(scrollX, scrollTop);
  } else pendingFindings = null;
  showStatus();
}

// A slow response lengthens the delay, so that an open tab cannot keep the database busy.
async function pollForever(refresh, interval) {
  for (let elapsedMs = 0; ; ) {
    const delayMs = Math.min(Math.max(interval, 4 * elapsedMs), MAX_REFRESH_DELAY_MS);
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    const start = performance.now();
    if (!paused && !document.hidden && $("main[data-live]")) await refresh();
    elapsedMs = performance.now() - start;
  }
}

function showSelection() {
  const form = $("#selection");
  if (!form) return;
  const count = getCheckboxes().filter((checkbox) => checkbox.checked).length;
  const selectPage = $("#select-page");
  selectPage.checked = count > 0 && count === getCheckboxes().length;
  selectPage.indeterminate = count > 0 && !selectPage.checked;
  form.classList.toggle("selecting", count > 0);
  $("#selected-count").textContent = count ? `${count} selected` : "Select this page";
}

function selectAll(checked) {
  for (const checkbox of getCheckboxes()) checkbox.checked = checked;
  showSelection();
}

function setPaused(value) {
  paused = value;
  sessionStorage.setItem("pgtasks-paused", paused);
  $("#live").setAttribute("aria-pressed", !paused);
  showStatus();
}

function showStatus() {
  let status = "Live";
  if (paused) status = "Paused";
  else if (!$("#stale").hidden) status = "Stale";
  else if (held.page || held.findings) status = "Held";
  $("#live").hidden = !$("main[data-live]");
  $("#live").dataset.status = $("#live span").textContent = status;
  $("#live").title =
    status === "Held" ? "Updates wait for your selection, focus or pointer" : "Pause or resume refreshing";
}

// Tells the next page when it was requested and, after an action, how this page was laid out.
function saveNavigation(layout = {}) {
  sessionStorage.setItem("pgtasks-navigation", JSON.stringify({ time: Date.now(), ...layout }));
}

function restoreNavigation() {
  const saved = JSON.parse(sessionStorage.getItem("pgtasks-navigation"));
  sessionStorage.removeItem("pgtasks-navigation");
  if (saved?.url !== location.href || !$("#message")) return;
  if (saved.findings) $("#findings")?.insertAdjacentHTML("afterbegin", saved.findings);
  scrollTo(0, saved.scrollY);
}

// The second click of a double click can arrive after the next page has replaced the first button.
function debounceClicks() {
  const saved = JSON.parse(sessionStorage.getItem("pgtasks-navigation"));
  const remainingMs = Math.min(DOUBLE_CLICK_MS, (saved?.time ?? 0) + DOUBLE_CLICK_MS - Date.now());
  if (remainingMs <= 0) return;
  root.classList.add("debouncing");
  setTimeout(() => root.classList.remove("debouncing"), remainingMs);
}

function handleSubmit(event) {
  if (submitting) return event.preventDefault();
  if ((event.submitter?.formMethod || event.target.method) !== "post") return;
  submitting = true;
  saveNavigation({ url: location.href, scrollY, findings: $("#findings")?.innerHTML });
}

// Following a link would abort the pending action's response, and with it the action's message.
function handleClick(event) {
  if (!event.target.closest("main a[href]")) return;
  if (submitting) event.preventDefault();
  else saveNavigation();
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("pgtasks-theme", root.dataset.theme);
}

function moveFocus(step) {
  const links = $$("[data-row]");
  const row = document.activeElement.closest("tr");
  const index = links.findIndex((link) => link.closest("tr") === row);
  links[Math.max(0, Math.min(links.length - 1, index + step))]?.focus();
}

const SHORTCUTS = {
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  x: () => document.activeElement.closest("tr")?.querySelector("input[name=id]")?.click(),
  Escape: () => selectAll(false),
  "/": () => $("[data-search]")?.focus(),
  p: () => setPaused(!paused),
  t: switchTheme,
  "?": () => $("#keys").togglePopover(),
};

function handleKeydown(event) {
  const typing = event.target.matches("input:not([type=checkbox]), select");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const link = /^[1-9]$/.test(event.key) && $$("#pages a")[event.key - 1];
  const shortcut = link ? () => link.click() : SHORTCUTS[event.key];
  if (!shortcut) return;
  if (event.key !== "Escape") event.preventDefault();
  shortcut();
}

debounceClicks();
addEventListener("submit", handleSubmit);
addEventListener("click", handleClick);
// The page is in use again after Back, or after the user has stopped the request.
addEventListener("pageshow", ({ persisted }) => persisted && (submitting = false));
globalThis.navigation?.addEventListener("navigateerror", () => (submitting = false));

addEventListener("DOMContentLoaded", () => {
  restoreNavigation();
  setTimeout(() => $("#message")?.remove(), MESSAGE_TIMEOUT_MS);
  addEventListener("keydown", handleKeydown);
  addEventListener("pageshow", showSelection);
  for (const type of ["pointerdown", "pointerup", "pointercancel", "pointermove"]) {
    addEventListener(type, (event) => {
      pointerDown = event.buttons > 0;
      pointerType = event.pointerType;
      pointerMovedAt = Date.now();
    });
  }
  addEventListener("change", ({ target }) => {
    if (target.id === "select-page") selectAll(target.checked);
    else showSelection();
  });
  // Keeps the URL short enough to share.
  addEventListener("formdata", ({ target, formData }) => {
    if (target.method !== "get") return;
    for (const [name, value] of [...formData]) if (!value.trim()) formData.delete(name);
  });
  $("#live").addEventListener("click", () => setPaused(!paused));
  $("#theme").addEventListener("click", switchTheme);
  setPaused(paused);
  refreshFindings();
  pollForever(refreshPage, REFRESH_INTERVAL_MS);
  pollForever(refreshFindings, FINDINGS_INTERVAL_MS);
});
