// The two charts, as SVG that is drawn anew at each width so that its text stays legible.

import { element, note, shape } from "./dom.js";
import { binaryUnit, inBinaryUnits, percent, significant } from "./numbers.js";

const HEIGHT = 280;
const MARGIN = { left: 46, right: 8, top: 20, bottom: 36 };
const NEAR_ENOUGH_TO_DRAW = 2.5; // a card over this many times the peak would flatten the picture
const PHASE_NAMES = { optimizer: "optimiser" };
const LETTER_WIDTH = 6.8;

function chart(description, draw) {
  const holder = element("div", { style: { height: `${HEIGHT}px` } });
  new ResizeObserver(([{ contentRect: { width } }]) => {
    const box = { left: MARGIN.left, right: width - MARGIN.right, top: MARGIN.top, bottom: HEIGHT - MARGIN.bottom };
    if (width) holder.replaceChildren(shape("svg", { width, height: HEIGHT, role: "img", "aria-label": description }, draw(box)));
  }).observe(holder);
  return holder;
}

const legend = (items) => element("ul", { class: "legend" },
  items.map(({ label, colour }) => element("li", {}, element("i", { style: { background: colour } }), label)));

const text = (x, y, anchor, words, kind) => shape("text", { x, y, "text-anchor": anchor, class: kind }, words);

const line = (x1, y1, x2, y2, kind) => shape("line", { x1, y1, x2, y2, class: kind });

function linear(end, from, to, isWhole) {
  const power = 10 ** Math.floor(Math.log10(end / 5));
  const step = Math.max(isWhole ? 1 : 0, [1, 2, 5, 10].find((factor) => factor * power >= end / 5.5) * power);
  const ticks = Array.from({ length: Math.floor(end / step) + 1 }, (_, at) => at * step);
  return Object.assign((value) => from + (value / end) * (to - from), { ticks });
}

function logarithmic(span, from, to) {
  const [low, high] = span.map(Math.log10);
  const powers = Array.from({ length: Math.floor(high) - Math.ceil(low) + 1 }, (_, at) => Math.ceil(low) + at);
  const ticks = powers.filter((power) => power % Math.ceil(powers.length / 6) === 0).map((power) => 10 ** power);
  return Object.assign((value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from), { ticks });
}

function axes(box, x, y, xLabel, yLabel) {
  const plain = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
  return [
    y.ticks.map((tick) => [line(box.left, y(tick), box.right, y(tick), "grid"), text(box.left - 6, y(tick) + 4, "end", plain(tick))]),
    x.ticks.filter((tick) => x(tick) < box.right - 10).map((tick) => text(x(tick), box.bottom + 15, "middle", plain(tick))),
    text((box.left + box.right) / 2, box.bottom + 32, "middle", xLabel),
    text(0, 10, "start", yLabel),
  ];
}

function phases(starts, box, x) {
  const named = Object.entries(starts).map(([name, at]) => [PHASE_NAMES[name] ?? name, x(at)]).sort((one, other) => one[1] - other[1]);
  return named.map(([name, left], at) => {
    const isLast = at === named.length - 1;
    const fits = (isLast ? box.right : named[at + 1][1]) - left > LETTER_WIDTH * name.length;
    const label = fits ? text(left + 4, box.top + 2, "start", name) : isLast && text(left - 3, box.top + 2, "end", `${name} →`);
    return [line(left, box.top - 8, left, box.bottom, "phase"), label];
  });
}

export function memoryChart({ edges, bands, peak_at: peakAt, peak_bytes: peak, phase_starts: starts }, { memory, costs }) {
  const cost = memory && costs.memory_bytes;
  const card = cost && memory.usable_bytes < NEAR_ENOUGH_TO_DRAW * cost.high ? memory.usable_bytes : 0;
  const top = Math.max(peak, cost?.high ?? 0, card, 1);
  const [unit, size] = binaryUnit(top);
  const draw = (box) => {
    const x = linear(edges.at(-1), box.left, box.right, true);
    const y = linear((1.12 * top) / size, box.bottom, box.top);
    const at = (bytes) => y(bytes / size);
    let heights = edges.map(() => 0);
    const areas = bands.map((band) => {
      heights = heights.map((height, place) => height + band.size_bytes[place]);
      const steps = edges.map((edge, place) => `H${x(edge).toFixed(1)}V${at(heights[place]).toFixed(1)}`).join("");
      return shape("path", { d: `M${box.left} ${box.bottom}${steps}V${box.bottom}Z`, fill: band.colour }, shape("title", {}, band.label));
    });
    // The two labels go on opposite sides, since the lines may be close.
    const level = (bytes, kind, ...label) => [line(box.left, at(bytes), box.right, at(bytes), kind), text(label[0], at(bytes) - 4, ...label.slice(1))];
    return [
      axes(box, x, y, "Operators run", unit),
      cost && shape("rect", { x: box.left, y: at(cost.high), width: box.right - box.left, height: at(cost.low) - at(cost.high), opacity: 0.06 }),
      areas.reverse(),
      phases(starts, box, x),
      card > 0 && level(card, "limit", box.right - 3, "end", `the card: ${inBinaryUnits(card)}`, "strong bad"),
      cost && level(cost.value, "line", box.left + 4, "start", `in all: ${inBinaryUnits(cost.value)}`, "strong"),
      shape("circle", { cx: x(peakAt), cy: at(peak), r: 3 }, shape("title", {}, `the peak: ${inBinaryUnits(peak)}`)),
    ];
  };
  const meaning = cost ? "The line adds the allocator's cache to the peak, and the grey band is its 90% interval." : "The dot marks the peak.";
  return [chart(`Memory over the step, which peaks at ${inBinaryUnits(peak)}`, draw), legend(bands), note(meaning)];
}

export function rooflineChart({ bandwidth_gb_s: bandwidth, peak_tflops: peaks, dots, flops_per_byte_span: xSpan, tflops_span: ySpan }) {
  const draw = (box) => {
    const [x, y] = [logarithmic(xSpan, box.left, box.right), logarithmic(ySpan, box.bottom, box.top)];
    const first = Math.max(xSpan[0], (ySpan[0] * 1e3) / bandwidth);
    const roofs = Object.entries(peaks).map(([name, peak]) => {
      const corners = [first, (peak * 1e3) / bandwidth, xSpan[1]].map((at) => `${x(at)},${y(Math.min(peak, (at * bandwidth) / 1e3))}`);
      return [shape("polyline", { points: corners.join(" "), class: "line" }), text(x((peak * 1e3) / bandwidth) - 12, y(peak) + 1, "end", `${name}: ${significant(peak)}`, "strong")];
    });
    const circles = dots.map(({ label, colour, flops_per_byte: intensity, tflops, time_share: shares }) =>
      shares.map((share, at) => tflops[at] >= ySpan[0] && shape("circle",
        { cx: x(intensity[at]), cy: y(tflops[at]), r: Math.sqrt(4 + 600 * share), fill: colour, opacity: 0.6 },
        shape("title", {}, `${label}: ${significant(tflops[at])} TFLOP/s, ${percent(share)} of the time`))));
    return [axes(box, x, y, "FLOPs a byte", "TFLOP/s"), circles, roofs];
  };
  const meaning = `A dot is a kernel, and its area its share of the time. Under the slope, memory (${bandwidth.toLocaleString("en")} GB/s) is the limit; a dot above it is served from the cache.`;
  return [chart("Each kernel's rate against its arithmetic intensity, under the device's roofs", draw), legend(dots), note(meaning)];
}
