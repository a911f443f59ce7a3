// Which hparams and metrics a table of runs shows, and in which order it lists the runs.

import { naturally, splitKey, titleOf } from "./format";
import type { Row, Value } from "./types";

export const isSetting = (key: string) => key.startsWith("hparams.") || key.startsWith("trainer.");

/** Trials and trainers report how far they are beside their metrics. */
export const isCounter = (name: string) => ["batches", "epochs", "records"].includes(name);

/** The keys that most runs have come first, and counters last. */
export function keysOf(runs: Row[]): string[] {
  const counts = new Map<string, number>();
  for (const run of runs) for (const key in run.values) counts.set(key, (counts.get(key) ?? 0) + 1);
  const isLast = (key: string) => Number(!isSetting(key) && isCounter(splitKey(key)[1]));
  return [...counts].sort((a, b) => isLast(a[0]) - isLast(b[0]) || b[1] - a[1]).map(([key]) => key);
}

export function differs(runs: Row[], key: string): boolean {
  return runs.some((run) => run.values[key] !== runs[0]?.values[key]);
}

export function defaultColumns(runs: Row[]): string[] {
  const keys = keysOf(runs);
  const first = (count: number, group: string) =>
    keys.filter((key) => splitKey(key)[0] === group && !isCounter(splitKey(key)[1])).slice(0, count);
  const varies = (key: string) =>
    differs(
      runs.filter((run) => key in run.values),
      key,
    );
  const best = first(2, "best");
  const settings = keys.filter((key) => isSetting(key) && differs(runs, key));
  // One that some runs only lack gets a column if there is room.
  const varying = settings.filter(varies).slice(0, 5);
  const chosen = [...new Set([...varying, ...settings])].slice(0, Math.max(varying.length, 3));
  return [...best, ...first(2 - best.length, "validation"), ...first(2, "training"), ...chosen];
}

export function largerIsBetter(runs: Row[], key: string): boolean {
  const [group, name] = splitKey(key);
  return group === "best" && runs.some((run) => run.larger_is_better.includes(name));
}

function valueAt(run: Row, key: string): Value | undefined {
  if (key === "name") return titleOf(run);
  const value = key.includes(".") ? run.values[key] : (run[key as keyof Row] as Value);
  if (value === "Infinity" || value === "-Infinity") return Number(value);
  return value === "NaN" ? null : value;
}

/** `order` is a key, with a minus before it for descending. Runs without a value come last either way. */
export function sorted(runs: Row[], order: string): Row[] {
  const [sign, key] = order.startsWith("-") ? [-1, order.slice(1)] : [1, order];
  return runs.toSorted((first, second) => {
    const [a, b] = [valueAt(first, key), valueAt(second, key)];
    if (a == null || b == null) return Number(a == null) - Number(b == null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : naturally(`${a}`, `${b}`));
  });
}
