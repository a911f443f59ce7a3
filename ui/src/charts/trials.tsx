// Parallel coordinates and scatter plots. Each trial is a link to its run.

import type { ComponentChildren } from "preact";
import { useLocation } from "preact-iso/router";
import { runPath } from "../address";
import { shown, titleOf } from "../format";
import type { Row } from "../types";
import { clipped, type Dimension, useWidth } from "./dimensions";

export interface Trials {
  /** Best first. */
  runs: Row[];
  colorOf: (run: Row) => string;
  focus: string | undefined;
  onFocus: (name: string | undefined) => void;
}

function Trial(props: Trials & { run: Row; dimensions: Dimension[]; children: ComponentChildren }) {
  const { run, focus, onFocus } = props;
  const { route } = useLocation();
  const values = props.dimensions.map(({ key, label }) => `${label}: ${shown(run.values[key] ?? "none")}`);
  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: The leaderboard has the same links for the keyboard.
    <g
      class={`trial ${focus === undefined ? "" : focus === run.name ? "focused" : "dimmed"}`}
      style={{ color: props.colorOf(run) }}
      onMouseEnter={() => onFocus(run.name)}
      onMouseLeave={() => onFocus(undefined)}
      onClick={() => route(runPath(run.name))}
    >
      <title>{[titleOf(run), ...values].join("\n")}</title>
      {props.children}
    </g>
  );
}

export function Parallel(props: Trials & { dimensions: Dimension[] }) {
  const { dimensions } = props;
  const [box, available] = useWidth();
  const [width, height] = [Math.max(available, 85 * dimensions.length), 320];
  const x = (index: number) => 70 + (index * (width - 125)) / Math.max(dimensions.length - 1, 1);
  const y = (share: number) => height - 22 - share * (height - 62);
  const pathOf = (run: Row) => {
    const points = dimensions.flatMap((it, index) => {
      const share = it.share(run);
      return share === undefined ? [] : [[x(index), y(share)] as const];
    });
    const curves = points.map(([right, to], index) => {
      const [left, from] = points[index - 1] ?? [];
      if (left === undefined) return `M${right},${to}`;
      const bend = (right - left) * 0.35;
      return `C${left + bend},${from} ${right - bend},${to} ${right},${to}`;
    });
    return curves.join("");
  };
  return (
    <div ref={box} class="scroller">
      <svg class="figure" width={width} height={height} role="img" aria-label="Parallel coordinates">
        {props.runs.toReversed().map((run) => (
          <Trial {...props} key={run.name} run={run}>
            <path d={pathOf(run)} class="target" />
            <path d={pathOf(run)} />
          </Trial>
        ))}
        {dimensions.map(({ key, label, ticks }, index) => (
          <g key={key} transform={`translate(${x(index)})`} class="axis">
            <line y1={y(0)} y2={y(1)} />
            <text class="name" y={20} text-anchor="middle">
              {clipped(label, 16)}
            </text>
            {ticks.map((tick) => (
              <g key={tick.label} transform={`translate(0 ${y(tick.share)})`}>
                <line x1={-4} />
                <text x={-8} dy="0.32em" text-anchor="end">
                  {clipped(tick.label, 10)}
                </text>
              </g>
            ))}
          </g>
        ))}
      </svg>
    </div>
  );
}

export function Scatter(props: Trials & { hparam: Dimension; score: Dimension }) {
  const { hparam, score } = props;
  const [box, width] = useWidth();
  const height = 220;
  const x = (share: number) => 60 + share * (width - 88);
  const y = (share: number) => height - 34 - share * (height - 48);
  return (
    <div ref={box}>
      <svg
        class="figure"
        width={width}
        height={height}
        role="img"
        aria-label={`${score.label} by ${hparam.label}`}
      >
        {score.ticks.map((tick) => (
          <g key={tick.label} transform={`translate(0 ${y(tick.share)})`} class="grid">
            <line x1={x(0) - 8} x2={x(1) + 8} />
            <text x={x(0) - 14} dy="0.32em" text-anchor="end">
              {tick.label}
            </text>
          </g>
        ))}
        {hparam.ticks.map((tick) => (
          <text key={tick.label} x={x(tick.share)} y={height - 12} text-anchor="middle">
            {clipped(tick.label, 12)}
          </text>
        ))}
        {props.runs.toReversed().map((run) => {
          const [across, up] = [hparam.share(run), score.share(run)];
          return across === undefined || up === undefined ? null : (
            <Trial {...props} key={run.name} run={run} dimensions={[hparam, score]}>
              <circle cx={x(across)} cy={y(up)} r={5} />
            </Trial>
          );
        })}
      </svg>
    </div>
  );
}
