// Calling the server, and making elements. Nothing here or elsewhere in the console parses text as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((each) => each || each === 0));
  return made;
}

class Locked extends Error {}

// Paths are relative, so that the console works under any prefix. A body makes it a POST.
async function call(path, body, settings = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const sending = body && { method: "POST", body: JSON.stringify(body) };
  if (body) headers["Content-Type"] = "application/json";
  const reply = await fetch(location.pathname.replace(/\/?$/, "/").replace(/^\/+/, "/") + path, { headers, ...sending, ...settings });
  if (reply.status === 401) throw new Locked(key ? "That key is wrong." : "This server needs its API key.");
  if (!reply.ok) {
    const failure = await reply.json().catch(() => null);
    throw new Error(failure?.error?.message ?? `The server answered ${reply.status}.`);
  }
  return reply;
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (held + piece.value).split("\n");
    held = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The answer was cut off.");
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
