// Numbers as the command line prints them.

import { FIGURES } from "./labels.js"; // written by server/labels.py

export const counted = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });

export const significant = (value, digits = 3) =>
  value ? value.toLocaleString("en", { minimumSignificantDigits: digits, maximumSignificantDigits: digits }) : "0";

export const percent = (share) => `${significant(100 * share, 2)}%`;

export function binaryUnit(bytes) {
  const power = [20, 30, 40].filter((bits) => bytes >= 2 ** bits).length;
  return [`${"KMGT"[power]}iB`, 1024 ** (power + 1)];
}

export function inBinaryUnits(bytes) {
  const [unit, size] = binaryUnit(bytes);
  return `${significant(bytes / size)} ${unit}`;
}

export function scaled(value, suffixes) {
  const power = Math.max(0, Math.min(suffixes.length - 1, Math.floor(Math.log10(value || 1) / 3)));
  return power ? `${significant(value / 1000 ** power)} ${suffixes[power]}` : counted(value);
}

/** A cost's unit, and a function that writes its value and both ends in that one unit. */
export function unitOf(name, value) {
  const over = (unit, size = 1) => [unit, (amount) => significant(amount / size)];
  if (name.endsWith("_bytes")) return over(...binaryUnit(value));
  if (name.endsWith("_ms")) return value >= 10_000 ? over("s", 1000) : over("ms");
  if (name === "max_rate_per_s") return over("requests/s");
  if (name.endsWith("_per_s")) return over(name.replace("_per_", "/"));
  if (name.startsWith("per_million")) return over("");
  const { unit, kind } = FIGURES[name];
  if (kind === "share") return over("%", 0.01);
  return unit || ["hours", "price", "requests_in_flight"].includes(name) ? over(unit) : ["", counted];
}

export function written(name, value) {
  const [unit, write] = unitOf(name, value);
  return `${write(value)} ${unit}`.trim();
}
