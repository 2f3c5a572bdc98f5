// The URL holds the question. Whenever it changes, the form and the answer follow.

import { answerParts } from "./answer.js";
import { askForToken, call } from "./client.js";
import { byId, element } from "./dom.js";
import { fill, form, hardwareOf, isListed, read, setUp } from "./form.js";

const SLOW_MS = 1500;
const KEPT_FOR_GRAPHS = ["model", "device", "price_per_hour", "predictor"]; // a graph fixes the other settings
let underWay = new AbortController();

function go(question) {
  const search = `?${question}`.replace(/%(3A|2F|2C|28|29)/g, decodeURIComponent); // easier to read in a message
  if (search !== location.search) history.pushState(null, "", search);
  return answer(question, true);
}

/** Runs one piece of work at a time, with its status and its error shown. */
async function working(status, work) {
  underWay.abort();
  const { signal } = (underWay = new AbortController());
  const slow = setTimeout(() => signal.aborted || byId("status").append(" A new model takes some seconds."), SLOW_MS);
  byId("status").textContent = status;
  byId("error").textContent = "";
  byId("answer").ariaBusy = "true";
  try {
    await work(signal);
  } catch (error) {
    if (signal.aborted) return;
    byId("answer").replaceChildren(); // an old answer beside a new question would mislead
    byId("error").textContent = error.message;
    byId("error").scrollIntoView({ block: "nearest" });
  } finally {
    clearTimeout(slow);
    if (!signal.aborted) {
      byId("status").textContent = "";
      byId("answer").ariaBusy = "false";
    }
  }
}

async function compared(row, devices, signal) {
  if (devices.length < 2) return null;
  if (new Set(devices.map(hardwareOf)).size > 1) throw new Error("FPGAs cannot be compared with GPUs or CPUs. Choose one kind.");
  if (hardwareOf(devices[0]) !== "fpga") return call("v1/compare", { ...row, device: devices }, signal);
  const answers = await call("v1/predict/batch", devices.map((device) => ({ ...row, device })), signal);
  return { rows: answers.map((each, at) => ({ device: devices[at], ...each })) };
}

function answer(question, isAsked) {
  const { show, device, ...row } = Object.fromEntries(question);
  const devices = question.getAll("device");
  if (row.input) row.input = question.getAll("input").join(" ").split(/\s+/);
  document.title = "Forerun";
  byId("uploaded").textContent = row.model?.match(/^upload:\w+\/(.*)/)?.[1] ?? "";
  byId("welcome").hidden = Boolean(row.model || isAsked);
  return working(row.model ? "Predicting…" : "", async (signal) => {
    if (!row.model && !isAsked) return byId("answer").replaceChildren();
    if (!row.model) throw new Error("Name a model, like timm:resnet50, or upload one.");
    if (!devices.length) throw new Error("Choose at least one device.");
    // In turn, so that one page holds only one worker.
    const comparison = await compared(row, devices, signal);
    const asked = (name) => (devices.includes(name) ? name : devices.find((each) => /^(cpu|cuda)/.test(each)) ?? name); // its answer names the chip
    const usable = comparison?.rows.filter((each) => !each.error).map((each) => asked(each.device)) ?? devices;
    const shown = [show, devices[0], ...usable].find((name) => usable.includes(name)) ?? devices[0];
    const explained = await call("v1/explain", { ...row, device: shown }, signal);
    const onShow = (name) => {
      question.set("show", asked(name));
      go(question);
    };
    byId("answer").replaceChildren(...answerParts(explained, comparison, { ...row, device: shown }, onShow));
    const { mode } = explained.prediction.settings; // a captured graph has its own
    if (!row.mode && mode !== "infer" && row.model.startsWith("upload:")) form.mode.value = mode;
    document.title = `${explained.title} · Forerun`;
    if (isAsked) byId("answer").focus({ preventScroll: true });
    if (isAsked || byId("answer").getBoundingClientRect().top > innerHeight / 2) reveal(byId("answer"));
  });
}

/** On a phone the answer lies under the form. */
function reveal(part) {
  const { top } = part.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) part.scrollIntoView();
}

function upload(file) {
  return working(`Uploading ${file.name}…`, async (signal) => {
    const body = new FormData();
    body.append("file", file);
    byId("file").value = ""; // so that choosing it again, after an edit, counts as a change
    form.model.value = (await call("v1/uploads", body, signal)).model;
    if (/\.mlir$/i.test(file.name)) fill(new URLSearchParams({ model: form.model.value, device: "cpu" }));
    if (/\.gz$/i.test(file.name)) fill(new URLSearchParams([...read()].filter(([name]) => KEPT_FOR_GRAPHS.includes(name))));
    form.requestSubmit();
  });
}

async function listModels() {
  const names = await call("v1/models").catch(() => []); // suggestions only
  byId("models").append(...names.map((value) => element("option", { value })));
}

/** A link may spell a device in any of the usual ways, and the form knows only the catalogue's names. */
async function withListedNames(question) {
  const named = (name) => call(`v1/devices/${encodeURIComponent(name)}`).then((device) => device.name, () => name);
  const names = await Promise.all(question.getAll("device").map((name) => (isListed(name) ? name : named(name))));
  question.delete("device");
  for (const name of new Set(names)) question.append("device", name);
  return question;
}

async function follow() {
  const question = await withListedNames(new URLSearchParams(location.search));
  fill(question);
  return answer(question, false);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  go(read());
});
await working("", async () => {
  if (location.hash === "#token") {
    await askForToken();
    return location.replace("leaderboard/");
  }
  const [devices, { paths }] = await Promise.all([call("v1/devices"), call("openapi.json")]);
  setUp(devices, paths["/v1/predict"].post.requestBody.content["application/json"].schema.properties);
  byId("file").addEventListener("change", ({ target }) => target.files[0] && upload(target.files[0]));
  form.model.addEventListener("focus", listModels, { once: true });
  addEventListener("popstate", follow);
  follow();
});
