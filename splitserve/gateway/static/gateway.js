// Calls the gateway, and asks for its API key when it wants one.
const STORED_KEY = "splitserve-api-key-v1";
const KEY_REFUSED = "That key was refused.";

// The message is for people. The status is set only if the gateway itself sent the error.
class CallError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

// A browser that blocks cookies has no storage either. The key then lasts only until a reload.
function keyStorage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

let apiKey = keyStorage()?.getItem(STORED_KEY) ?? "";

async function call(path, options) {
  const key = apiKey;
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new CallError("The gateway cannot be reached.");
  });
  // A reply to an earlier key says nothing of the one that has been entered since.
  if (key === apiKey && response.ok) acceptKey();
  if (key === apiKey && response.status === 401) askForKey();
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (body?.error?.message) throw new CallError(body.error.message, response.status);
  throw new CallError(`A proxy answered ${response.status} in place of the gateway.`);
}

function acceptKey() {
  $("login").hidden = true;
  $("key").value = "";
  say("key-problem", "");
  if (apiKey) keyStorage()?.setItem(STORED_KEY, apiKey);
}

function askForKey() {
  $("login").hidden = false;
  if (apiKey) say("key-problem", KEY_REFUSED, "bad");
  apiKey = "";
  keyStorage()?.removeItem(STORED_KEY);
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  // Every key is printable ASCII, and a header could carry little else.
  if (/^[!-~]+$/.test(key)) {
    apiKey = key;
    say("key-problem", "Checking the key…");
  } else {
    say("key-problem", KEY_REFUSED, "bad");
  }
});
