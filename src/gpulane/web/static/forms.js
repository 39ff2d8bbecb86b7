// Forms work without this. It adds the live preview, and asks before a step that can't be undone.

import { isThere, offline, post } from "./line.js";
import { morph, parse } from "./morph.js";

const PAUSE_IN_TYPING_MS = 500;

// Whether a submitted form waits for the console's answer. It must stay in the page until then.
export let isChecking = false;

export function guardSubmissions() {
  let isChecked = false; // the console has answered just now
  document.addEventListener("submit", async (event) => {
    const form = event.target;
    if (form.method !== "post" || isChecked) return;
    event.preventDefault();
    const { confirm: question } = form.dataset;
    if (form.ariaBusy || (question && !confirm(question))) return;
    form.ariaBusy = "true"; // a second click must not submit a second job
    isChecking = true;
    isChecked = await isThere();
    isChecking = false;
    if (isChecked) {
      form.requestSubmit(event.submitter);
      isChecked = false;
    } else {
      // What was typed stays in view, and goes to no stranger on the console's port.
      form.ariaBusy = null;
      offline.scrollIntoView();
    }
  });
  addEventListener("pageshow", () => {
    for (const form of document.forms) form.ariaBusy = null;
  });
  document.querySelector("[aria-invalid]")?.focus();
}

export function afterTyping(form, act) {
  let timer;
  const soon = () => {
    clearTimeout(timer);
    timer = setTimeout(act, PAUSE_IN_TYPING_MS);
  };
  form.addEventListener("input", soon);
  return soon;
}

function isEdited(field) {
  return field.matches("textarea, input:not([type=checkbox])") && field.value !== field.defaultValue;
}

export function previewAsTyped(form) {
  let latest;
  const again = afterTyping(form, async () => {
    const body = (latest = new URLSearchParams(new FormData(form)));
    const response = await post(form.dataset.preview, body);
    if (!response) return;
    const page = parse(await response.text());
    const preview = page.getElementById("preview");
    if (body !== latest || !preview) return;
    if (preview.hasAttribute("data-awaited")) again();
    morph(document.getElementById("preview"), preview);
    for (const notes of form.querySelectorAll("[data-notes]")) {
      morph(notes, page.getElementById(notes.id));
      const isWrong = notes.querySelector(".error");
      const field = document.getElementById(notes.dataset.notes);
      if (field) field.ariaInvalid = isWrong ? "true" : null;
      if (isWrong) notes.closest("details")?.setAttribute("open", "");
    }
  });
  form.querySelector("[data-without-script]").hidden = true;
  // For what the browser filled back in, or was typed before this script had loaded.
  const wasRefused = form.querySelector("[aria-invalid], .form-error .notice");
  if (!wasRefused || [...form.elements].some(isEdited)) again();
}
