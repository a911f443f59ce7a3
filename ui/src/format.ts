import type { Row } from "./types";

const whole = new Intl.NumberFormat("en-US");
const moments = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

export function number(value: number, digits = 4): string {
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e12) return whole.format(value);
  if (size < 1e-3 || size >= 1e9) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return size >= 10 ** digits ? whole.format(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

export function brief(value: number): string {
  const unit = (
    [
      [1e12, "T"],
      [1e9, "G"],
      [1e6, "M"],
      [1e4, "k"],
    ] as const
  ).find(([least]) => Math.abs(value) >= least);
  if (!unit || Math.abs(value) >= 1e15) return number(value, 6);
  return `${Number((value / (unit[1] === "k" ? 1e3 : unit[0])).toPrecision(7))}${unit[1]}`;
}

/** A value in full, as for copying. */
export const exact = (value: unknown) => (typeof value === "string" ? value : JSON.stringify(value));
export const shown = (value: unknown) => (typeof value === "number" ? number(value) : exact(value));

export function duration(seconds: number): string {
  if (seconds < 0) return `-${duration(-seconds)}`;
  if (seconds === 0) return "0s";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 59.95) return `${Number(seconds.toFixed(1))}s`;
  const all = Math.round(seconds);
  const pair = (large: number, first: string, small: number, second: string) => {
    const rest = Math.floor((all % large) / small);
    return `${Math.floor(all / large)}${first}${rest ? ` ${rest}${second}` : ""}`;
  };
  if (all < 3600) return pair(60, "m", 1, "s");
  return all < 86400 ? pair(3600, "h", 60, "m") : pair(86400, "d", 3600, "h");
}

export function ago(time: number): string {
  const seconds = Date.now() / 1000 - time;
  return seconds < 60 ? "just now" : `${duration(seconds).split(" ")[0]} ago`;
}

export function size(bytes: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const moment = (time: number) => moments.format(time * 1000);
export const percent = (share: number) => `${Number((100 * share).toFixed(1))}%`;
export const counted = (count: number, noun: string) =>
  `${whole.format(count)} ${noun}${count === 1 ? "" : "s"}`;
export const titleOf = (run: Row) => run.display_name ?? run.name;

/** Split a key such as "hparams.model.width" into its group and its name. */
export function splitKey(key: string): [string, string] {
  const dot = key.indexOf(".");
  return [key.slice(0, dot), key.slice(dot + 1)];
}

export function quoted(word: string): string {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}
