// Keep the part named "live" current by fetching the same page again.

import { afterTyping, guardSubmissions, isChecking, previewAsTyped } from "./forms.js";
import { KEY, isThere, offline } from "./line.js";
import { followLog } from "./log.js";
import { morph, parse, showEnds } from "./morph.js";
import { keepTyping } from "./unsent.js";

const PAGE_EVERY_MS = 2000;
const LOG_EVERY_MS = 1000;
const pause = document.getElementById("pause");
const live = document.getElementById("live");
// A page that answers a form has no address of its own, and takes that of the form. So going
// back to it, or loading it again, submits nothing.
let address = document.documentElement.dataset.address || live?.dataset.live || document.referrer;

async function refresh() {
  const asked = address;
  const response = await fetch(asked);
  const page = parse(await response.text());
  if (page.documentElement.dataset.key !== KEY) throw new Error("another server has this port now");
  if (asked !== address || isChecking) return;
  const newer = page.getElementById("live");
  if (newer) morph(live, newer);
  else location.replace(asked); // to show what is wrong
}

function repeat(step, everyMs) {
  setTimeout(async () => {
    if (!document.hidden && pause.ariaPressed === "false") {
      const hasFailed = await step().then(() => false, () => true);
      if (step === refresh) offline.hidden = !hasFailed;
    }
    repeat(step, everyMs);
  }, everyMs);
}

function filterAsTyped(form) {
  afterTyping(form, () => {
    const filters = [...new FormData(form)].filter(([, value]) => value);
    address = `${form.action}?${new URLSearchParams(filters)}`;
    history.replaceState(null, "", address);
    refresh().catch(() => (offline.hidden = false));
  });
}

// This takes the token out of the address bar and the history.
if (address) history.replaceState(null, "", address + location.hash);

guardSubmissions();
keepTyping();
showEnds(document);
document.querySelectorAll("[data-preview]").forEach(previewAsTyped);
document.querySelectorAll("[data-filters]").forEach(filterAsTyped);
if (live) {
  pause.hidden = false;
  pause.addEventListener("click", () => (pause.ariaPressed = pause.ariaPressed === "false"));
  repeat(refresh, PAGE_EVERY_MS);
  repeat(followLog, LOG_EVERY_MS);
} else {
  repeat(isThere, PAGE_EVERY_MS);
}
