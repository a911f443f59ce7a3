// The axes on which trials are placed by an hparam or by their score.

import { scaleLinear, scaleLog, scalePoint } from "d3-scale";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { brief, exact, naturally, number } from "../format";
import type { Row } from "../types";

export interface Dimension {
  key: string;
  label: string;
  /** From 0 to 1, or undefined if the run has no such value. */
  share: (run: Row) => number | undefined;
  ticks: { share: number; label: string }[];
}

/** `kind` is a type of the experiment file, such as "log" or "categorical". */
export function dimensionOf(runs: Row[], key: string, label: string, kind: string): Dimension {
  const values = runs.map((run) => run.values[key]).filter((value) => value !== undefined);
  if (kind === "categorical") {
    const isNumeric = values.every((value) => typeof value === "number");
    const names = [...new Set(values.map(exact))].sort(
      isNumeric ? (a, b) => Number(a) - Number(b) : naturally,
    );
    const scale = scalePoint(names, [0, 1]).padding(0.4);
    const ticks = names.map((name) => ({ share: scale(name) ?? 0, label: name }));
    return { key, label, ticks, share: (run) => scale(exact(run.values[key])) };
  }
  const numbers = values.filter((value) => typeof value === "number");
  const [least, most] = [Math.min(...numbers), Math.max(...numbers)];
  const isLog = least > 0 && (kind === "log" || (kind === "score" && most / least > 50));
  const scale = (isLog ? scaleLog() : scaleLinear()).domain([least, most]).range([0.04, 0.96]);
  // A logarithmic scale offers every digit, which is too many unless its range is narrow.
  const digits = !isLog || most / least < 5 ? /./ : most / least < 300 ? /^[13]e/ : /^1e/;
  const isShown = (tick: number) => digits.test(tick.toExponential()) && (kind !== "int" || tick % 1 === 0);
  return {
    key,
    label,
    ticks: scale
      .ticks(4)
      .filter(isShown)
      .map((tick) => ({ share: scale(tick), label: least === most ? number(tick, 3) : brief(tick) })),
    share: ({ values }) => (typeof values[key] === "number" ? scale(values[key]) : undefined),
  };
}

export const clipped = (text: string, most: number) =>
  text.length > most ? `${text.slice(0, most - 1)}…` : text;

export function useWidth() {
  const box = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const element = box.current as HTMLDivElement;
    const observer = new ResizeObserver(() => setWidth(element.clientWidth));
    observer.observe(element);
    setWidth(element.clientWidth);
    return () => observer.disconnect();
  }, []);
  return [box, width] as const;
}
