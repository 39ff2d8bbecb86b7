// Keep what is typed into any form that posts, and bring it back. See web/unsent.py.

import { KEY, ROOT, post } from "./line.js";

const FIELDS = "textarea[name], select[name], input[name]:not([type=hidden], [type=radio])";
const notice = document.getElementById("unsent");
const answered = document.documentElement.dataset.answered; // the form whose answer this page is
const kept = new Map(); // an Unsent for each form's element
const encoder = new TextEncoder();
const cipher = crypto.subtle
  .digest("SHA-256", encoder.encode(KEY))
  .then((bytes) => crypto.subtle.importKey("raw", bytes, "AES-GCM", false, ["encrypt", "decrypt"]));
let sealing = Promise.resolve();
let sending = Promise.resolve();

export function keepTyping() {
  // Each tab has a copy of its own text, until a submission of it leads to another page.
  if (!answered) sessionStorage.removeItem(sessionStorage.getItem("submitted"));
  sessionStorage.removeItem("submitted");
  document.addEventListener("input", ({ target }) => {
    if (target.matches(FIELDS) && target.form?.matches("[method=post]")) change(target);
  });
  // This tells the console what to forget once it has taken the form.
  document.addEventListener("formdata", ({ target, formData }) => {
    const { form, at } = kept.get(target) ?? {};
    if (form) formData.set("unsent", JSON.stringify({ form, at }));
  });
  for (const form of document.querySelectorAll("form[method=post]")) {
    if (form.querySelector(FIELDS)) bringBack(form);
  }
}

function unsentOf(form) {
  if (!kept.has(form)) kept.set(form, { form: nameOf(form), action: actionOf(form), at: 0, values: {} });
  return kept.get(form);
}

// The name under which a form's text is kept, the same in every console.
// A form that was opened filled shares nothing with a blank one.
function nameOf(form) {
  const [path] = actionOf(form).split("?");
  if (answered?.split(/[ ?]/)[0] === path) return answered;
  return isFilled(form) ? `${path} ${location.pathname.replace(ROOT, "")}${location.search}` : actionOf(form);
}

// Where the form posts to. For a filled form, that may name the version that it was filled from.
function actionOf(form) {
  return form.getAttribute("action").replace(ROOT, "");
}

function isFilled(form) {
  const isUsual = (field) => field.matches("select") || firstValue(field) === (field.dataset.usual ?? "");
  return ![...form.querySelectorAll(FIELDS)].every(isUsual);
}

function valueOf(field) {
  return field.type === "checkbox" ? (field.checked ? "on" : "") : field.value;
}

function firstValue(field) {
  if (field.matches("select")) return (field.querySelector("[selected]") ?? field.options[0])?.value;
  return field.type === "checkbox" ? (field.defaultChecked ? "on" : "") : field.defaultValue;
}

function isEdited(field) {
  return valueOf(field) !== firstValue(field);
}

function change(field) {
  const unsent = unsentOf(field.form);
  unsent.values[field.name] = valueOf(field);
  save(unsent);
}

// Send the text to the console. Until it, or a later console, has it, the browser keeps a copy.
function save(unsent) {
  const at = (unsent.at = Math.max(Date.now(), unsent.at + 1));
  const text = JSON.stringify(unsent);
  const sealed = (sealing = sealing.then(() => seal(unsent.form, text)).catch(() => {}));
  sending = sending.then(async () => {
    if (at !== unsent.at) return;
    const response = await post(`${ROOT}/unsent`, new URLSearchParams({ unsent: text }));
    await sealed;
    if (response?.ok && at === unsent.at) localStorage.removeItem(await slot(unsent.form));
  }).catch(() => {});
}

async function bringBack(form) {
  const unsent = unsentOf(form);
  const fields = [...form.querySelectorAll(FIELDS)];
  const key = await slot(unsent.form);
  addEventListener("submit", ({ target, defaultPrevented }) => {
    if (target === form && !defaultPrevented) sessionStorage.setItem("submitted", key);
  });
  const earlier = await earlierText(unsent);
  const typedMeanwhile = fields.filter(isEdited);
  const inAddress = new URLSearchParams(location.search);
  const lacking = fields.filter(
    (field) => !inAddress.has(field.name) && (earlier.values[field.name] ?? valueOf(field)) !== valueOf(field),
  );
  const restore = (chosen) => {
    for (const field of chosen) fill(field, earlier.values[field.name]);
    if (chosen.length) show("restored", () => startAfresh(form));
  };
  const goesOn = !isFilled(form) || (isReturn() && earlier.action === unsent.action);
  if (goesOn || unsent.form === answered) unsent.values = { ...earlier.values, ...unsent.values };
  if (unsent.form !== answered) {
    // Text that arrived in the field where the user is would mix with their next keys.
    const offered = lacking.filter((field) => !goesOn || isEdited(field) || field === document.activeElement);
    restore(lacking.filter((field) => !offered.includes(field)));
    if (offered.length) show("offered", () => restore(offered));
  }
  typedMeanwhile.forEach(change);
}

// What was last typed into the form in this tab, or else in any other.
async function earlierText(unsent) {
  const [inConsole, inBrowser, inTab] = await Promise.all([
    fetch(`${ROOT}/unsent?${new URLSearchParams({ form: unsent.form })}`).then((r) => r.json(), () => null),
    unseal(localStorage, unsent.form).catch(() => null),
    unseal(sessionStorage, unsent.form).catch(() => null),
  ]);
  const latest = (inBrowser?.at > (inConsole?.at ?? 0) ? inBrowser : inConsole) ?? { at: 0, values: {} };
  if (inBrowser && latest !== inBrowser && !unsent.at) localStorage.removeItem(await slot(unsent.form));
  unsent.at = Math.max(unsent.at, latest.at);
  return inTab ?? latest;
}

// Whether the user is back at this page, by a reload, the history or one of its tabs.
function isReturn() {
  const [{ type }] = performance.getEntriesByType("navigation");
  const from = document.referrer && new URL(document.referrer);
  return type !== "navigate" || (from?.pathname === location.pathname && from.search !== location.search);
}

function fill(field, value) {
  if (field.type === "checkbox") field.checked = Boolean(value);
  else if (!field.options || [...field.options].some((option) => option.value === value)) field.value = value;
  field.closest("details")?.setAttribute("open", "");
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

// Show one part of the notice until its button is pressed.
function show(kind, act) {
  const part = notice.querySelector(`[data-kind=${kind}]`);
  notice.hidden = part.hidden = false;
  part.querySelector("button").onclick = () => {
    part.hidden = true;
    act();
  };
}

function startAfresh(form) {
  const unsent = unsentOf(form);
  HTMLFormElement.prototype.reset.call(form);
  unsent.values = {};
  save(unsent);
  form.dispatchEvent(new Event("input")); // for its preview
  form.querySelector(FIELDS).focus();
  notice.hidden = true;
}

// The form's key in the browser's storage. It is hashed, since a form's name may name a job or a cluster.
async function slot(name) {
  return base64(await crypto.subtle.digest("SHA-256", encoder.encode(KEY + name)));
}

async function seal(name, text) {
  const iv = crypto.getRandomValues(new Uint8Array(12));
  const sealed = await crypto.subtle.encrypt({ name: "AES-GCM", iv }, await cipher, encoder.encode(text));
  for (const storage of [localStorage, sessionStorage]) {
    storage.setItem(await slot(name), `${base64(iv)} ${base64(sealed)}`);
  }
}

async function unseal(storage, name) {
  const [iv, sealed] = storage.getItem(await slot(name)).split(" ").map(fromBase64);
  const text = await crypto.subtle.decrypt({ name: "AES-GCM", iv }, await cipher, sealed);
  const unsent = JSON.parse(new TextDecoder().decode(text));
  return unsent.form === name ? unsent : null;
}

function base64(buffer) {
  return btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join(""));
}

function fromBase64(text) {
  return Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
}
