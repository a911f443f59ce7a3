import { ZoomOut } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { numberIn, useSettings } from "../address";
import { Choice, Slider, Toggle } from "../parts/controls";
import { Swatch } from "../parts/layout";
import { usePalette } from "../theme";
import type { Mark } from "../types";
import type { Range } from "./drawing";

/** All charts of a view share these. */
export function useChartSettings(isSystem = false) {
  const [settings, change] = useSettings();
  const [start, end] = [numberIn(settings, "from"), numberIn(settings, "to")];
  const rounded = (value: number) => Number(value.toFixed(3));
  return {
    isTime: settings.has("x") ? settings.get("x") === "time" : isSystem,
    isLog: settings.has("log"),
    smoothing: Math.min(Math.max(numberIn(settings, "smoothing") ?? 0, 0), 0.99),
    showsRolledBack: settings.has("rolled-back"),
    showsMarks: !settings.has("no-marks"),
    enlarged: settings.get("enlarged"),
    range: start !== undefined && end !== undefined && start < end ? ([start, end] as Range) : undefined,
    zoom: (range?: Range) => change({ from: range && rounded(range[0]), to: range && rounded(range[1]) }),
    change,
  };
}

export function ChartToolbar(props: { marks: Mark[]; isSystem?: boolean; children?: ComponentChildren }) {
  const { change, ...settings } = useChartSettings(props.isSystem);
  const palette = usePalette();
  const kinds = [...new Set(props.marks.map((mark) => mark.kind))];
  const flag = (name: string) => (on: boolean) => change({ [name]: on ? 1 : null });
  return (
    <div class="toolbar">
      {props.children}
      <Choice
        label="Horizontal axis"
        value={settings.isTime ? "time" : "steps"}
        options={{ steps: "Steps", time: "Time" }}
        onChange={(x) => change({ x, from: null, to: null })}
      />
      <div class="slider">
        Smoothing
        <Slider
          label="Smoothing"
          value={settings.smoothing}
          max={0.99}
          step={0.01}
          text={`${settings.smoothing}`}
          onChange={(value) => change({ smoothing: value || null })}
        />
        <span aria-hidden>{settings.smoothing.toFixed(2)}</span>
      </div>
      <Toggle on={settings.isLog} onChange={flag("log")}>
        Log scale
      </Toggle>
      {!props.isSystem && (
        <Toggle on={settings.showsRolledBack} onChange={flag("rolled-back")}>
          Rolled back
        </Toggle>
      )}
      {kinds.length > 0 && (
        <Toggle on={settings.showsMarks} onChange={(on) => flag("no-marks")(!on)}>
          Marks
        </Toggle>
      )}
      {settings.range && (
        <button type="button" onClick={() => settings.zoom()}>
          <ZoomOut />
          Reset zoom
        </button>
      )}
      <span class="legend">
        {settings.showsRolledBack && (
          <span>
            <Swatch color={`${palette.bad}90`} />
            rolled back
          </span>
        )}
        {settings.showsMarks &&
          kinds.map((kind) => (
            <span key={kind}>
              <i
                class={kind === "checkpoint" ? "triangle" : "dashes"}
                style={{ color: palette.marks[kind] }}
              />
              {kind}
            </span>
          ))}
      </span>
    </div>
  );
}
