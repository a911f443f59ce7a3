// A chart's vertical scale. uPlot is given heights from 0 to 1, because its own axes give up on the numbers
// of a diverged run.

import { ticks } from "d3-array";
import { brief, number } from "../format";
import type { Line } from "./lines";

export interface Vertical {
  /** Null for a value that has no place on the scale. */
  heightOf: (value: number | null) => number | null;
  ticks: number[];
  labels: string[];
}

const MARGIN = 0.06;

/** Powers of ten, or evenly spaced numbers if the range is too narrow for those. */
function logTicks(low: number, high: number): number[] {
  const span = high - low;
  if (span < 0.8) return ticks(10 ** low, 10 ** high, 5);
  const powers = Array.from({ length: Math.ceil(span) + 2 }, (_, index) => Math.floor(low) + index);
  return powers
    .filter((power) => power % Math.ceil(span / 6) === 0)
    .flatMap((power) => (span < 2.5 ? [1, 2, 5] : [1]).map((digit) => Number(`${digit}e${power}`)))
    .filter((value) => Math.log10(value) >= low && Math.log10(value) <= high);
}

/** A chart with no positive value stays linear. */
export function verticalOf(lines: Line[], wantsLog: boolean): Vertical {
  const values = lines.flatMap((line) => line.y).filter((value) => value !== null);
  const isLog = wantsLog && values.some((value) => value > 0);
  const places = isLog ? values.filter((value) => value > 0).map(Math.log10) : values;
  const least = places.reduce((a, b) => Math.min(a, b), places[0] ?? 0);
  const most = places.reduce((a, b) => Math.max(a, b), least);
  const isFlat = most - least <= Math.abs(most) * 1e-12;
  const margin = isFlat ? Math.abs(most) * 0.1 || 1 : (most - least) * MARGIN;
  const [low, high] = [least - margin, most + margin];
  const heightOf = (value: number | null) =>
    value === null || (isLog && value <= 0)
      ? null
      : ((isLog ? Math.log10(value) : value) - low) / (high - low);
  const marked = !values.length ? [] : isLog ? logTicks(low, high) : ticks(low, high, 5);
  const labels = marked.map(brief);
  return {
    heightOf,
    ticks: marked.map((value) => heightOf(value) ?? 0),
    labels: new Set(labels).size < labels.length ? marked.map((value) => number(value, 14)) : labels,
  };
}
