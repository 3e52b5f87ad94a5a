// The playground: a conversation with a text model, or clips and videos from the others.

let models = [];
let conversation = [];
let running = null;

const chosen = () => models.find((each) => each.model === byId("model").value);
const number = (id) => (byId(id).value === "" ? null : Number(byId(id).value));

function offerModels(found) {
  const names = (list) => JSON.stringify(list.map((each) => each.model));
  const changed = names(found) !== names(models);
  models = found;
  if (changed) {
    byId("model").replaceChildren(...models.map((each) => new Option(each.model, each.model)));
    choose();
  }
}

async function choose() {
  const model = chosen();
  clear();
  for (const each of document.querySelectorAll("[data-for]")) each.hidden = each.dataset.for !== model.gives;
  byId("attach").hidden = model.gives !== "video" && !model.stages.some((stage) => stage.name === "vision");
  byId("pictures").multiple = model.gives === "text";
  byId("pictures").value = "";
  if (model.gives === "speech") {
    const listed = call(`v1/audio/voices?model=${encodeURIComponent(model.model)}`).then((reply) => reply.json());
    const { voices } = await listed.catch(() => ({ voices: ["alloy"] }));
    byId("voice").replaceChildren(...voices.map((name) => new Option(name, name)));
  }
}

function clear() {
  running?.abort();
  conversation = [];
  for (const each of byId("transcript").querySelectorAll("audio, video")) URL.revokeObjectURL(each.src);
  byId("transcript").replaceChildren();
}

async function write(model, prompt, pictures, turn, signal) {
  const parts = [...pictures.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: prompt }];
  const messages = [...conversation, { role: "user", content: parts }];
  const asking = model.route === "/v1/completions" ? { prompt } : { messages };
  const settings = { model: model.model, max_tokens: number("tokens"), temperature: number("temperature"), stream: true };
  const [reasoning, answer] = [note(""), element("div", "text")];
  turn.replaceChildren(reasoning, answer);
  for await (const { choices: [choice] } of stream(model.route.slice(1), { ...asking, ...settings }, signal)) {
    reasoning.append(choice.delta?.reasoning ?? "");
    answer.append(choice.delta?.content ?? choice.text ?? "");
  }
  conversation = [...messages, { role: "assistant", content: answer.textContent }];
}

async function play(tag, reply, turn) {
  const source = URL.createObjectURL(await reply.blob());
  turn.replaceChildren(Object.assign(element(tag), { controls: true, autoplay: true, src: source }));
}

async function speak(model, input, _, turn, signal) {
  const body = { model: model.model, input, voice: byId("voice").value || null, response_format: "wav" };
  await play("audio", await call("v1/audio/speech", body, { signal }), turn);
}

async function film(model, prompt, pictures, turn, signal) {
  const settings = { size: byId("size").value.trim() || null, num_frames: number("frames"), image_reference: pictures[0] };
  let job = await (await call("v1/videos", { model: model.model, prompt, ...settings })).json();
  while (job.status !== "completed") {
    if (job.error) throw new Error(job.error.message);
    if (signal.aborted) {
      await call(`v1/videos/${job.id}`, null, { method: "DELETE" });
      signal.throwIfAborted();
    }
    turn.replaceChildren(note(job.waiting_for ?? (job.status === "queued" ? "Queued" : `${job.progress}%`)));
    await pause(500);
    job = await (await call(`v1/videos/${job.id}`)).json();
  }
  await play("video", await call(`v1/videos/${job.id}/content`, null, { signal }), turn);
  turn.append(...job.warnings.map(note));
}

const asUrl = (file) => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
  reader.readAsDataURL(file);
});

function busy(controller) {
  running = controller;
  byId("send").disabled = Boolean(controller);
  byId("stop").hidden = !controller;
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  busy(new AbortController());
  const [model, prompt] = [chosen(), byId("prompt").value];
  const [asked, turn] = [element("div", "turn user", element("div", "text", prompt)), element("div", "turn assistant", note("Working"))];
  byId("transcript").append(asked, turn);
  byId("prompt").value = "";
  try {
    const pictures = await Promise.all([...byId("pictures").files].map(asUrl));
    asked.prepend(...pictures.map((src) => Object.assign(element("img"), { src, alt: "Your picture" })));
    await { text: write, speech: speak, video: film }[model.gives](model, prompt, pictures, turn, running.signal);
    byId("pictures").value = "";
  } catch (error) {
    turn.append(running.signal.aborted ? note("Stopped.") : element("div", "error text", error.message));
    if (!running.signal.aborted) byId("prompt").value ||= prompt;
  }
  busy(null);
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("model").addEventListener("change", choose);
byId("clear").addEventListener("click", clear);
byId("stop").addEventListener("click", () => running?.abort());
