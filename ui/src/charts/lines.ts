// Turns the server's points into the lines that a plot draws.

import type { Curve, Points } from "../types";

export interface Line {
  /** The lines of one run or group share an id, and light up together. */
  id: string;
  label: string;
  color: string;
  /** A "raw" line lies faintly behind its smoothed one. */
  role: "main" | "raw" | "rolled-back";
  x: number[];
  y: (number | null)[];
  /** What was reported, where `y` is smoothed. */
  reported: (number | null)[];
}

/** An exponential moving average, corrected so that it does not begin at zero. */
function smoothed(values: (number | null)[], weight: number): (number | null)[] {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    sum = sum * weight + value;
    total = total * weight + 1;
    return sum / total;
  });
}

/** A plot keeps one value for each x, so a repeated x is moved by less than can be seen. */
function increasing(x: number[]): number[] {
  let last = -Infinity;
  return x.map((value) => {
    last = value > last ? value : last + Math.max(Math.abs(last), 1) * 1e-12;
    return last;
  });
}

// The smoothing holds for a curve of this many points. One with fewer, such as validations, would lag.
const USUAL_POINTS = 500;
const LEAST_WEIGHT = 0.1;

export function linesOf(curve: Curve, look: Pick<Line, "id" | "label" | "color">, smoothing: number): Line[] {
  const line = (role: Line["role"], points: Points, y = points.y): Line => ({
    ...look,
    role,
    x: increasing(points.x),
    y,
    reported: points.y,
  });
  const { points } = curve;
  const weight = smoothing ** Math.max(USUAL_POINTS / Math.max(points.x.length, 1), 1);
  const abandoned = curve.rolled_back.map((each) => line("rolled-back", each));
  if (weight < LEAST_WEIGHT) return [line("main", points), ...abandoned];
  return [line("raw", points), ...abandoned, line("main", points, smoothed(points.mean ?? points.y, weight))];
}

/** The index of the value in a sorted list that is nearest to `x`. */
export function nearest(sorted: number[], x: number): number {
  let [low, high] = [0, sorted.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if ((sorted[middle] as number) < x) low = middle;
    else high = middle;
  }
  return x - (sorted[low] as number) <= (sorted[high] as number) - x ? low : high;
}
