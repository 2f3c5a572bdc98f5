// An answer, from its verdict down to its assumptions.

import { memoryChart, rooflineChart } from "./charts.js";
import { bar, element, note, section, table } from "./dom.js";
import { FIGURES } from "./labels.js"; // written by server/labels.py
import { counted, inBinaryUnits, percent, scaled, significant, unitOf, written } from "./numbers.js";

const BASES = {
  learned: "calibrated on real measurements of this set-up",
  extrapolated: "outside what was measured, so the interval is wider",
  analytical: "worked out, and fitted to nothing",
  measured: "really run",
};
const VERDICTS = { fits: ["Fits", "good"], tight: ["Tight", "doubt"], "does not fit": ["Does not fit", "bad"] };
const LIMITS = { compute: "compute", memory: "memory", launches: "kernel launches", bubble: "pipeline bubble" };
const STEP_PARTS = { compute: "compute", communication: "exposed communication", bubble: "pipeline bubble", optimizer: "optimiser" };
const SEVERAL_GPUS = ["tensor_parallel", "expert_parallel", "pipeline_parallel", "devices", "replicas"];
const UPLOAD = /^upload:\w+\//;

export function answerParts({ prediction, title, layers, memory, roofline }, comparison, row, onShow) {
  const { chip, workload } = prediction;
  const heading = [row.model.replace(UPLOAD, ""), " ", element("small", {}, title.slice(workload.name.length + 1))];
  const charts = memory && roofline && [
    section("Memory over the step", memoryChart(memory, prediction)),
    section(prediction.settings.mode === "generate" ? "Roofline of the prefill" : "Roofline", rooflineChart(roofline)),
  ];
  return [
    element("section", {}, element("h2", {}, heading), verdict(prediction), list(prediction.warnings, "warnings"), figures(prediction)),
    chip && chipUse(prediction),
    prediction.engine && engineBudget(prediction),
    comparison && (chip ? chips : devices)(comparison, prediction.device, onShow),
    isSplit(prediction) && stepSplit(prediction),
    charts && element("div", { class: "pair" }, charts),
    chip ? designLayers(chip) : layers.length && costliestLayers(layers, prediction),
    prediction.assumptions.length && section("Assumptions", list(prediction.assumptions, "notes")),
    askAgain(row),
  ].filter(Boolean);
}

const list = (texts, kind) => texts.length > 0 && element("ul", { class: kind }, texts.map((text) => element("li", {}, text)));

const basis = (name) => element("span", { class: `basis ${name}`, title: BASES[name] }, name);

const isOverloaded = ({ load, fits }) => load?.overloaded && fits !== false;

function verdictWord(prediction) {
  if (isOverloaded(prediction)) return element("span", { class: VERDICTS["does not fit"][1] }, "Overloaded");
  const [word, kind] = VERDICTS[prediction.verdict] ?? ["Not known", "quiet"];
  return element("span", { class: kind }, word);
}

function verdict({ verdict: name, memory, costs, chip, engine, settings, device, load, fits }) {
  if (isOverloaded({ load, fits })) {
    const holds = `It holds about ${significant(costs.max_rate_per_s.value)} requests a second, so the waits grow without end.`;
    return element("p", { class: `verdict ${VERDICTS["does not fit"][1]}` }, element("b", {}, "Overloaded. "), holds);
  }
  if (!name) return null;
  let why = "";
  if (chip) {
    const [resource, share] = Object.entries(chip.shares).sort((one, other) => other[1] - one[1])[0];
    why = `It takes ${percent(share)} of the ${FIGURES[resource].label}s of ${device}, its fullest resource.`;
  } else if (engine) {
    why = `The ${load ? "longest request" : "batch"} needs a KV pool of ${inBinaryUnits(engine.batch_bytes)}, and ${engine.stack} has ${poolSize(engine)} on ${device}.`;
    if (settings.batch > engine.max_requests) why += ` It runs ${counted(engine.max_requests)} requests at once.`;
  } else if (memory) {
    why = `It needs ${inBinaryUnits(costs.memory_bytes.value)}, and ${device} offers ${inBinaryUnits(memory.usable_bytes)}.`;
    if (name === "tight") why += " A real run may run out of memory.";
  }
  return element("p", { class: `verdict ${VERDICTS[name][1]}` }, element("b", {}, `${VERDICTS[name][0]}. `), why);
}

const poolSize = ({ pool_bytes: size }) => (size ? inBinaryUnits(size) : "none");

function engineBudget({ engine, settings }) {
  const facts = [
    ["Memory share", String(engine.memory_share)],
    [settings.tensor_parallel > 1 ? "KV pool, each GPU" : "KV pool", poolSize(engine)],
    ["Tokens it holds", counted(engine.pool_tokens)],
    ["Such requests it holds", counted(engine.pool_requests)],
  ];
  const cards = facts.map(([label, value]) => element("div", {}, element("dt", {}, label), element("dd", {}, element("b", {}, value))));
  return section(`To start ${engine.stack}`, element("pre", { id: "engine-command" }, engine.command), element("dl", { class: "figures" }, cards));
}

const isSplit = ({ job, settings }) => job && (settings.devices > 1 || settings.accumulate > 1 || settings.offload);

function stepSplit({ job, costs: { latency_ms: { value: totalMs } } }) {
  const rows = Object.entries(job.split_ms).filter(([, ms]) => ms).map(([part, ms]) => ({
    cells: [STEP_PARTS[part], bar({ value: ms }, totalMs), `${significant(ms)} ms`, percent(ms / totalMs)],
  }));
  const steps = job.steps ? `, and the job ${counted(job.steps)} steps` : "";
  return section("Where a step's time goes", table([["Part"], ["", "drawn"], ["Time", "number"], ["Share", "number"]], rows),
    note(`A step takes ${counted(job.global_batch)} samples${steps}.`));
}

function throughputOf({ throughput, load, costs: { latency_ms: latency } }) {
  if (load) return Object.entries(load.throughput).at(-1);
  const [name, value] = Object.entries(throughput).at(-1) ?? [];
  const at = (ms) => (value * latency.value) / ms;
  return name && [name, { value, low: at(latency.high), high: at(latency.low), basis: latency.basis }];
}

function figures(prediction) {
  const { costs, price, chip, workload } = prediction;
  const several = Math.max(...SEVERAL_GPUS.map((name) => prediction.settings[name] ?? 1));
  const found = Object.entries(FIGURES).flatMap(([key, { label: heading }]) => {
    const label = several > 1 && ["memory_bytes", "power_w"].includes(key) ? `${heading}, each GPU` : heading;
    const [name, cost] = key === "throughput" ? throughputOf(prediction) ?? [] : [key, costs[key] ?? price?.[key]];
    return cost && !(key in (chip?.shares ?? {})) ? [{ label, name, cost }] : [];
  });
  const cards = found.map(({ label, name, cost }) => {
    const [unit, write] = unitOf(name, cost.value);
    const ends = cost.low === cost.high ? "" : `${write(cost.low)} to ${write(cost.high)}`;
    const value = element("b", {}, write(cost.value), element("small", {}, ` ${unit}`));
    return element("div", { "data-figure": name }, element("dt", {}, label),
      element("dd", {}, value, element("span", { class: "quiet" }, ends), basis(cost.basis)));
  });
  const bases = [...new Set(found.map(({ cost }) => cost.basis))].map((name) => ` ${name[0].toUpperCase()}${name.slice(1)}: ${BASES[name]}.`);
  const weights = workload.parameters ? `${scaled(workload.parameters, ["", "k", "M", "B", "T"])} parameters, ` : "";
  const size = `${weights}${scaled(workload.flops, ["", "k", "M", "G", "T", "P"])} FLOPs.`;
  return [element("dl", { class: "figures" }, cards), note(`${size} Each range is a 90% interval.${bases.join("")}`)];
}

function deviceRows(rows, shown, onShow, cellsOf) {
  return rows.map((row) => {
    if (row.error) return { cells: [row.device, row.error] };
    const name = element("button", { type: "button", title: `Show ${row.device} in full`, onclick: () => onShow(row.device) }, row.device);
    return { cells: [name, ...cellsOf(row)], isCurrent: row.device === shown };
  });
}

function devices({ rows, rank_by: rankBy, shared_price: sharedPrice }, shown, onShow) {
  const end = Math.max(...rows.map((row) => row.costs?.latency_ms?.high ?? 0));
  const cell = (name, cost) => cost && `${written(name, cost.value)}${cost.basis === "extrapolated" ? "*" : "\u2007"}`;
  const price = Object.keys(rows.find((row) => row.price)?.price ?? {}).at(-1);
  const third = price ? FIGURES[price].label : "Energy";
  const columns = [["Device"], ["Latency", "number"], ["90% interval", "drawn"], [third, "number roomy"], ["Memory", "number roomy"], ["Fit", "number wraps"]];
  const cellsOf = (row) => {
    const { latency_ms: latency, energy_j: energy, memory_bytes: memory } = row.costs;
    const drawn = latency && bar(latency, end, row.fits === false || isOverloaded(row) ? "over" : "");
    return [cell("latency_ms", latency), drawn, price ? cell(price, row.price[price]) : cell("energy_j", energy), cell("memory_bytes", memory), verdictWord(row)];
  };
  const overlap = rows.some((row) => row.overlaps_previous) ? " Where two intervals overlap, their order is not sure." : "";
  const shared = sharedPrice ? " One price is used for all, so their costs differ only by speed." : "";
  return section("Devices compared", table(columns, deviceRows(rows, shown, onShow, cellsOf)),
    note(`Ranked by ${rankBy}, with those that do not fit last.${shared}${overlap} * Extrapolated. Choose a device to see it in full.`));
}

function chips({ rows }, shown, onShow) {
  const names = Object.keys(rows.find((row) => row.chip).chip.shares);
  const columns = [["Device"], ...names.map((name) => [FIGURES[name].label, name === "ff" ? "number roomy" : "number"]), ["Fit", "number wraps"]];
  const cellsOf = (row) => [...names.map((name) => (name in row.chip.shares ? percent(row.chip.shares[name]) : "")), verdictWord(row)];
  return section("Devices compared", table(columns, deviceRows(rows, shown, onShow, cellsOf)));
}

function chipUse({ chip, costs }) {
  const columns = [["Resource"], ["Used", "number"], ["90% interval", "number wraps"], ["", "drawn roomy"], ["Share", "number"], ["Basis", "number roomy"]];
  const rows = Object.entries(chip.shares).map(([name, share]) => {
    const cost = costs[name];
    const ends = cost.low === cost.high ? "" : `${counted(cost.low)} to ${counted(cost.high)}`;
    const label = [FIGURES[name].label, " ", element("small", {}, `of ${counted(chip.available[name])}`)];
    return { cells: [label, `${counted(cost.value)}${cost.basis === "extrapolated" ? "*" : ""}`, ends, bar(cost, chip.available[name], share > 1 ? "whole over" : "whole"), percent(share), basis(cost.basis)] };
  });
  const footnote = Object.keys(chip.shares).some((name) => costs[name].basis === "extrapolated") ? " * Extrapolated." : "";
  return section("Chip use", table(columns, rows), note(`This imitates ${chip.imitates}. BRAM is in blocks of ${chip.bram_kb} Kb.${footnote}`));
}

function designLayers({ layers }) {
  const names = ["lut", "ff", "dsp", "bram", "cycles"].filter((name) => name in layers[0].costs);
  const end = Math.max(1, ...layers.map((layer) => layer.costs.lut ?? 0));
  const columns = [["Layer"], ["", "drawn roomy"], ...names.map((name) => [FIGURES[name].label, "number"])];
  return section("By layer", table(columns, layers.map(({ name, kind, costs }) => ({
    cells: [[name, " ", element("small", {}, kind)], bar({ value: costs.lut ?? 0 }, end), ...names.map((each) => counted(Math.round(costs[each])))],
  }))));
}

function costliestLayers(shown, { costs, time_shares: shares }) {
  const rest = 1 - shown.reduce((sum, layer) => sum + layer.share, 0);
  const time = (ms) => `${significant(ms)} ms`;
  const rows = shown.map(({ name, operator, latency_ms: ms, share }) => ({
    cells: [[name, " ", element("small", {}, operator)], bar({ value: share }, shown[0].share), time(ms), percent(share)],
  }));
  if (rest > 1e-4) rows.push({ cells: ["all other layers", "", time(rest * costs.latency_ms.value), percent(rest)] });
  const limits = Object.entries(shares).map(([name, share]) => `${LIMITS[name] ?? name} ${Math.round(100 * share)}%`);
  return section("Costliest layers", table([["Layer"], ["", "drawn"], ["Time", "number"], ["Share", "number"]], rows),
    limits.length > 0 && note(`The time is bound by: ${limits.join(", ")}.`));
}

/** Quoted, since a link's text may be anyone's and this is pasted into a shell. */
function commandFor({ model, ...settings }) {
  const quoted = (text) => (/^[\w@%+:,./-]+$/.test(text) ? text : `'${text.replace(/\p{C}/gu, " ").replaceAll("'", "'\\''")}'`);
  const flags = Object.entries(settings).flatMap(([name, values]) => [values].flat().map((value) => {
    const flag = quoted(`--${name.replaceAll("_", "-")}`);
    return value === "true" ? flag : `${flag} ${quoted(value)}`;
  }));
  return ["forerun predict", quoted(model.replace(UPLOAD, "")), ...flags].join(" ");
}

function askAgain(row) {
  const onclick = async ({ target }) => {
    await navigator.clipboard.writeText(location.href);
    target.textContent = "Copied";
  };
  const kept = UPLOAD.test(row.model) ? " It lasts as long as the server keeps the upload." : "";
  return section("Share it", element("pre", {}, commandFor(row)),
    element("p", { class: "quiet" }, navigator.clipboard && element("button", { type: "button", onclick }, "Copy the link"),
      ` This page's address holds the question.${kept}`));
}
