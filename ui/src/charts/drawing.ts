// The options with which uPlot draws lines, axes and marks.

import uPlot from "uplot";
import { brief, duration } from "../format";
import type { Palette } from "../theme";
import type { Mark } from "../types";
import type { Line } from "./lines";
import type { Vertical } from "./vertical";

export type Range = [number, number];

export interface Picture {
  lines: Line[];
  marks: Mark[];
  /** No line crosses these places, because the run was down. */
  breaks: number[];
  isTime: boolean;
  vertical: Vertical;
  range: Range | undefined;
}

const FONT = "11px Inter, system-ui, sans-serif";
const TIME_STEPS = [0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800].concat(
  [1, 2, 3, 6, 12, 24, 48, 120, 240, 720, 2400, 8760].map((hours) => hours * 3600),
);
const WHOLE_STEPS = Array.from(
  { length: 45 },
  (_, n) => ([1, 2, 5][n % 3] as number) * 10 ** Math.floor(n / 3),
);

export const placeOf = (mark: Mark, isTime: boolean) => (isTime ? mark.time : mark.step);

export function dataOf({ lines, breaks, vertical }: Picture): uPlot.AlignedData {
  const tableOf = (line: Line): uPlot.AlignedData => {
    const [x, y] = [[...line.x], line.y.map(vertical.heightOf)];
    for (const place of breaks) {
      const index = x.findIndex((it) => it > place);
      if (index > 0 && x[index - 1] !== place) {
        x.splice(index, 0, place);
        y.splice(index, 0, null);
      }
    }
    return [x, y];
  };
  return uPlot.join(lines.map(tableOf));
}

function seriesOf(line: Line, palette: Palette, isCrowded: boolean): uPlot.Series {
  const stroke = {
    main: line.color,
    raw: line.color + (isCrowded ? "1c" : "38"),
    "rolled-back": palette.bad + (line.x.length > 200 ? "58" : "b0"),
  }[line.role];
  return {
    stroke,
    width: line.role === "main" && (line.x.length < 200 || line.y !== line.reported) ? 1.75 : 1.25,
    pxAlign: false,
    points: { show: line.x.length <= (isCrowded ? 12 : 40), size: 5, width: 0, fill: stroke },
  };
}

export function optionsOf(picture: Picture, palette: Palette): Omit<uPlot.Options, "width" | "height"> {
  const { lines, isTime, vertical, range } = picture;
  const axis = { stroke: palette.text, font: FONT, ticks: { show: false }, gap: 6 };
  const isCrowded = lines.length > 6;
  const whole = (min: number, max: number): Range => {
    const margin = (max - min) * 0.012 || 1;
    return [min - margin, max + margin];
  };
  return {
    legend: { show: false },
    padding: [10, 22, 0, 4],
    cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 4 } },
    focus: { alpha: 0.15 },
    scales: {
      x: { time: false, range: (_, min, max) => range ?? whole(min, max) },
      y: { range: () => [0, 1] },
    },
    axes: [
      {
        ...axis,
        size: 30,
        space: 72,
        grid: { show: false },
        border: { show: true, stroke: palette.grid, width: 1 },
        incrs: isTime ? TIME_STEPS : WHOLE_STEPS,
        values: (_, values) => values.map(isTime ? duration : brief),
      },
      {
        ...axis,
        size: 16 + 6.6 * Math.max(4, ...vertical.labels.map((label) => label.length)),
        grid: { stroke: palette.grid, width: 1 },
        splits: vertical.ticks,
        values: () => vertical.labels,
      },
    ],
    series: [{}, ...lines.map((line) => seriesOf(line, palette, isCrowded))],
    hooks: { draw: [(plot) => drawMarks(plot, picture, palette)] },
  };
}

function drawMarks(plot: uPlot, { marks, lines, isTime }: Picture, palette: Palette): void {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  const bottom = bbox.top + bbox.height;
  const pixelOf = (place: number) => Math.round(plot.valToPos(place, "x", true));
  const isInside = (x: number) => x >= bbox.left - 1 && x <= bbox.left + bbox.width + 1;
  ctx.save();
  ctx.lineWidth = unit;
  const kindsAt = new Map<number, Set<string>>();
  for (const mark of marks) {
    const x = pixelOf(placeOf(mark, isTime));
    if (!isInside(x)) continue;
    ctx.fillStyle = ctx.strokeStyle = palette.marks[mark.kind];
    ctx.beginPath();
    if (mark.kind === "checkpoint") {
      ctx.moveTo(x, bottom - 6 * unit);
      ctx.lineTo(x + 3.5 * unit, bottom);
      ctx.lineTo(x - 3.5 * unit, bottom);
    } else {
      ctx.setLineDash([3 * unit, 3 * unit]);
      ctx.moveTo(x + 0.5, bbox.top);
      ctx.lineTo(x + 0.5, bottom);
      ctx.stroke();
      ctx.beginPath();
      // Marks of several kinds at one place get a dot each.
      const kinds = (kindsAt.get(x) ?? new Set()).add(mark.kind);
      kindsAt.set(x, kinds);
      ctx.arc(x + 0.5, bbox.top + 8 * unit * (kinds.size - 1), 3 * unit, 0, 2 * Math.PI);
    }
    ctx.fill();
  }
  // A cross at the top shows a value that is NaN or infinite.
  ctx.setLineDash([]);
  ctx.strokeStyle = palette.bad;
  ctx.lineWidth = 1.5 * unit;
  ctx.beginPath();
  const places = lines.flatMap(({ x, reported, role }) =>
    role === "main" ? x.filter((_, index) => reported[index] === null) : [],
  );
  let free = -Infinity;
  for (const x of places
    .map(pixelOf)
    .filter(isInside)
    .sort((a, b) => a - b)) {
    if (x < free) continue;
    free = x + 10 * unit;
    for (const side of [-3 * unit, 3 * unit]) {
      ctx.moveTo(x - side, bbox.top - 3 * unit);
      ctx.lineTo(x + side, bbox.top + 3 * unit);
    }
  }
  ctx.stroke();
  ctx.restore();
}
