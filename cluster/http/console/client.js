// Calling the server, and making elements. Nothing here or elsewhere in the console parses text as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((each) => each || each === 0));
  return made;
}

class Locked extends Error {}
class Interrupted extends Error {}

// Paths are relative, so that the console works under any prefix. A body makes it a POST.
async function call(path, body, { headers: more, ...settings } = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...more, ...(key && { Authorization: `Bearer ${key}` }) };
  const sending = body && { method: "POST", body: JSON.stringify(body) };
  if (body) headers["Content-Type"] = "application/json";
  const reply = await fetch(location.pathname.replace(/\/?$/, "/").replace(/^\/+/, "/") + path, { headers, ...sending, ...settings });
  if (reply.status === 401) throw new Locked(key ? "That key is wrong." : "This server needs its API key.");
  if (!reply.ok) {
    const failure = await reply.json().catch(() => null);
    throw new (reply.status > 500 ? Interrupted : Error)(failure?.error?.message ?? `The server answered ${reply.status}.`);
  }
  return reply;
}

// Each whole event's JSON and id.
async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read()).done; ) {
    const blocks = (held + piece.value).split("\n\n");
    held = blocks.pop();
    for (const block of blocks) {
      const field = (name) => block.split("\n").find((line) => line.startsWith(name))?.slice(name.length);
      if (field("data: ") === "[DONE]") return;
      if (!field("data: ")) continue;
      const event = JSON.parse(field("data: "));
      if (event.error) throw new (event.error.code === "server_shutdown" ? Interrupted : Error)(event.error.message);
      yield [event, field("id: ")];
    }
  }
  throw new Interrupted("The answer was cut off.");
}

// A stream that is cut is resumed after its last event, with 15 tries a second apart. To fetch, a network failure is a TypeError.
async function* stream(path, body, signal) {
  for (let headers, tries = 0; ; await pause(1000)) {
    try {
      for await (const [event, id] of events(await call(path, body, { headers, signal }))) {
        [headers, tries] = [id && { "Last-Event-ID": id }, 0];
        yield event;
      }
      return;
    } catch (error) {
      if (!headers || ++tries > 15 || !(error instanceof Interrupted || error instanceof TypeError)) throw error;
    }
  }
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
