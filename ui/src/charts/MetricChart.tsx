import { Maximize2, Minimize2 } from "lucide-preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { useApi } from "../api";
import { brief, counted, shown, titleOf } from "../format";
import { Swatch } from "../parts/layout";
import { Folded, Problems, Waiting } from "../parts/messages";
import { seriesColor, usePalette } from "../theme";
import type { Curve, Listing, Mark, Row } from "../types";
import { linesOf } from "./lines";
import { systemTitle } from "./names";
import { Plot } from "./Plot";
import { useChartSettings } from "./settings";
import { verticalOf } from "./vertical";

interface Props {
  runs: Row[];
  name: string;
  /** The lines have a colour for each run if `colors` is given, and otherwise one for each group. */
  groups: string[];
  colors?: string[];
  marks: Mark[];
  /** The metric that stands in for steps. */
  stepMetric?: string | null;
  isSystem?: boolean;
  focus?: string;
  isWide?: boolean;
}

/** A chart is drawn, and asks for its points, only while it is nearly in sight. */
export function MetricChart(props: Props) {
  const { name, groups } = props;
  const card = useRef<HTMLElement>(null);
  const [isSeen, setSeen] = useState(false);
  const settings = useChartSettings(props.isSystem);
  useLayoutEffect(() => {
    const note = (changes: IntersectionObserverEntry[]) => setSeen(changes.at(-1)?.isIntersecting ?? false);
    const observer = new IntersectionObserver(note, { rootMargin: "400px" });
    observer.observe(card.current as HTMLElement);
    return () => observer.disconnect();
  }, []);
  const id = `${groups.join()}.${name}`;
  const [title, subtitle] = props.isSystem ? systemTitle(name) : [name, props.colors && groups[0]];
  const isEnlarged = settings.enlarged === id;
  return (
    <section
      ref={card}
      class={`card chart ${isEnlarged || props.isWide ? "wide" : ""} ${props.colors ? "" : "captioned"}`}
      aria-label={name}
    >
      <header>
        <h3 title={name}>
          {title} <small>{subtitle}</small>
        </h3>
        {!props.isWide && (
          <button
            type="button"
            class="icon"
            aria-label={`${isEnlarged ? "Shrink" : "Enlarge"} ${name}`}
            onClick={() => settings.change({ enlarged: isEnlarged ? null : id })}
          >
            {isEnlarged ? <Minimize2 /> : <Maximize2 />}
          </button>
        )}
      </header>
      {isSeen && <Curves {...props} />}
    </section>
  );
}

function Curves({ runs, name, groups, colors, marks, stepMetric, isSystem, focus }: Props) {
  const palette = usePalette();
  const settings = useChartSettings(isSystem);
  const { isTime, isLog, smoothing, range, showsMarks } = settings;
  const parameters = {
    run: runs.map((run) => run.name),
    group: groups,
    name,
    x: isTime ? "time" : stepMetric,
    start: range?.[0],
    end: range?.[1],
    rolled_back: settings.showsRolledBack,
    is_system: isSystem,
  };
  const { data, error } = useApi<Listing<Curve>>("curves", parameters, runs, true);
  const curves = (data?.items ?? []).flatMap((curve) => {
    const index = runs.findIndex((run) => run.name === curve.run);
    const run = runs[index];
    if (!run) return [];
    const order = ["training", "validation", ...groups].indexOf(curve.group);
    const look = colors
      ? { id: run.name, label: titleOf(run), color: colors[index] as string }
      : { id: curve.group, label: curve.group, color: seriesColor(palette, isSystem ? 0 : order) };
    return [{ curve, look }];
  });
  const looks = JSON.stringify(curves.map(({ look }) => look));
  // Looks and ranges are compared as text, so that equal ones do not redraw the plot.
  const picture = useMemo(() => {
    // The first run is drawn last, on top of the others.
    const ordered = colors ? curves.toReversed() : curves;
    const lines = ordered.flatMap(({ curve, look }) => linesOf(curve, look, smoothing));
    return {
      lines,
      marks: showsMarks ? marks.filter((mark) => !(isTime && mark.kind === "rung")) : [],
      breaks: isTime ? marks.filter((mark) => mark.kind === "restart").map((mark) => mark.time) : [],
      vertical: verticalOf(lines, isLog),
      isTime,
      range,
    };
  }, [data, looks, marks, showsMarks, isTime, isLog, smoothing, `${range}`]);
  if (!data) return <Waiting error={error} />;
  return (
    <>
      <Problems error={error} />
      <Folded summary="Some values may be missing" warnings={data.warnings} />
      {picture.lines.some((line) => line.x.length) ? (
        <Plot label={name} picture={picture} onZoom={settings.zoom} focus={focus} />
      ) : (
        <p class="plot blank">No values yet</p>
      )}
      {!colors && (
        <footer>
          {curves.map(({ curve, look }) => (
            <span key={look.id} title={`The last of ${counted(curve.total, "value")}`}>
              <Swatch color={look.color} />
              {look.label}{" "}
              <b>
                {typeof curve.last === "number" && isSystem
                  ? brief(Number(curve.last.toPrecision(4)))
                  : shown(curve.last ?? "")}
              </b>
            </span>
          ))}
        </footer>
      )}
    </>
  );
}
