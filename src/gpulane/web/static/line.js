// The line to the console. Once that has stopped, anybody's server may answer on its port.

export const { root: ROOT, key: KEY } = document.documentElement.dataset;
export const offline = document.getElementById("offline");

// Whether this page's own console answers. A notice stays up for as long as it doesn't.
export async function isThere() {
  const answer = await fetch(`${ROOT}/key`).then((response) => response.text(), () => "");
  offline.hidden = answer === KEY;
  return answer === KEY;
}

// Sends the user's text to the console and to nobody else. Gives null if it isn't there.
export async function post(address, body) {
  return (await isThere()) ? fetch(address, { method: "POST", body }).catch(() => null) : null;
}
