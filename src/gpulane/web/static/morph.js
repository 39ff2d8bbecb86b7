// Make an element look like its newer copy, and keep the reader's focus, scrolling and selection.

export function parse(html) {
  return new DOMParser().parseFromString(html, "text/html");
}

export function morph(node, newer) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== newer.data) changeText(node, newer.data);
    return;
  }
  if (node.matches("[data-log], [data-typed]")) return; // the log's follower or the user owns it
  const isAtEnd = node.hasAttribute("data-tail") && atEnd(node);
  copyAttributes(node, newer);
  const wanted = [...newer.childNodes];
  const ids = new Set(wanted.map((child) => child.id));
  for (const child of [...node.children]) if (child.id && !ids.has(child.id)) child.remove();
  let next = node.firstChild;
  for (const child of wanted) {
    const old = counterpart(next, child);
    if (!old) {
      node.insertBefore(child, next);
      showEnds(child);
      continue;
    }
    // A row that has overtaken the one where the reader is gets moved, so that this one stays.
    if (isReaderBetween(next, old)) node.insertBefore(old, next);
    else while (next !== old) next = removeAndAdvance(next);
    morph(old, child);
    next = old.nextSibling;
  }
  while (next) next = removeAndAdvance(next);
  if (isAtEnd) node.scrollTop = node.scrollHeight;
}

export function atEnd(box) {
  return box.scrollHeight - box.scrollTop - box.clientHeight < 8;
}

export function showEnds(part) {
  for (const box of part.querySelectorAll?.("[data-tail]") ?? []) box.scrollTop = box.scrollHeight;
}

// An element with an id is looked for further on. Any other must stand in the same place.
function counterpart(old, child) {
  while (old && child.id && old.id !== child.id) old = old.nextSibling;
  return old?.nodeName === child.nodeName && old.id === child.id ? old : null;
}

// Whether an element with an id, from `first` up to `end`, has the focus or a selection's start.
function isReaderBetween(first, end) {
  const places = [document.activeElement, getSelection().anchorNode];
  for (let node = first; node !== end; node = node.nextSibling) {
    if (node.id && places.some((place) => node.contains(place))) return true;
  }
  return false;
}

// Replace only what follows the common start, so that a selection in a growing text stays.
function changeText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

function removeAndAdvance(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function copyAttributes(node, newer) {
  const isOwn = (name) => name === "open" || name === "aria-busy";
  for (const { name } of [...node.attributes]) {
    if (!isOwn(name) && !newer.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of newer.attributes) {
    if (!isOwn(name) && node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
}
