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

// The same in every console. A form that was opened filled shares nothing with a blank one.
function nameOf(form) {
  const [path] = actionOf(form).split("?");
  if (answered?.split(/[ ?]/)[0] === path) return answered;
  return isFilled(form) ? `${path} ${location.pathname.replace(ROOT, "")}${location.search}` : actionOf(form);
}

// That of a filled form may name the version of what it was filled from.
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

function change(field) {
  const unsent = unsentOf(field.form);
  unsent.values[field.name] = valueOf(field);
  save(unsent);
}

// The browser's own copy covers the time until the console has it, which may be a later console.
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
  const [there, here] = await Promise.all([
    fetch(`${ROOT}/unsent?${new URLSearchParams({ form: unsent.form })}`).then((r) => r.json(), () => null),
    unseal(unsent.form).catch(() => null),
  ]);
  const earlier = (here?.at > (there?.at ?? 0) ? here : there) ?? { at: 0, values: {} };
  unsent.at = Math.max(unsent.at, earlier.at);

  const isEdited = (field) => valueOf(field) !== firstValue(field);
  const inAddress = new URLSearchParams(location.search);
  const lacking = fields.filter(
    (field) => !inAddress.has(field.name) && (earlier.values[field.name] ?? valueOf(field)) !== valueOf(field),
  );
  const restore = (chosen) => {
    for (const field of chosen) fill(field, earlier.values[field.name]);
    if (chosen.length) show("restored", () => startAfresh(form));
  };
  const goesOn = !isFilled(form) || (isReturn() && earlier.action === unsent.action);
  const typedMeanwhile = fields.filter(isEdited);
  if (unsent.form === answered) unsent.values = { ...earlier.values, ...unsent.values };
  else if (goesOn) restore(lacking.filter((field) => !isEdited(field)));
  else if (lacking.length) show("offered", () => restore(lacking));
  typedMeanwhile.forEach(change);
  if (here && earlier !== here && !typedMeanwhile.length) localStorage.removeItem(await slot(unsent.form));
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

function show(kind, act) {
  notice.hidden = false;
  for (const part of notice.children) part.hidden = part.dataset.kind !== kind;
  const button = notice.querySelector(`[data-kind=${kind}] button`);
  button.addEventListener("click", act, { once: true });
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

// A form's name holds those of a job or a cluster, so it is hidden too.
async function slot(name) {
  return base64(await crypto.subtle.digest("SHA-256", encoder.encode(KEY + name)));
}

async function seal(name, text) {
  const iv = crypto.getRandomValues(new Uint8Array(12));
  const sealed = await crypto.subtle.encrypt({ name: "AES-GCM", iv }, await cipher, encoder.encode(text));
  localStorage.setItem(await slot(name), `${base64(iv)} ${base64(sealed)}`);
}

async function unseal(name) {
  const [iv, sealed] = localStorage.getItem(await slot(name)).split(" ").map(fromBase64);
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
