import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { duration, number } from "../format";
import { Swatch } from "../parts/layout";
import { usePalette } from "../theme";
import { dataOf, optionsOf, type Picture, placeOf, type Range } from "./drawing";
import { nearest } from "./lines";

interface Props {
  label: string;
  picture: Picture;
  onZoom: (range: Range | undefined) => void;
  /** The id of the lines that stand out. */
  focus?: string;
}

interface Cursor {
  left: number;
  top: number;
}

const MOST_READINGS = 8;
const NEAR_PIXELS = 6;
// How far each key moves the two ends of the range, as a share of its width.
const KEYS: Record<string, Range> = {
  "+": [0.25, -0.25],
  "=": [0.25, -0.25],
  "-": [-0.5, 0.5],
  ArrowLeft: [-0.2, -0.2],
  ArrowRight: [0.2, 0.2],
};

export function Plot({ label, picture, onZoom, focus }: Props) {
  const box = useRef<HTMLDivElement>(null);
  const palette = usePalette();
  const [plot, setPlot] = useState<uPlot>();
  const [cursor, setCursor] = useState<Cursor>();
  const [isDragging, setDragging] = useState(false);
  const zoom = useRef(onZoom);
  zoom.current = onZoom;
  // New points wait for the end of a drag, which would otherwise be lost with the plot that it began on.
  const held = useRef(picture);
  if (!isDragging) held.current = picture;
  const drawn = held.current;

  useLayoutEffect(() => {
    const element = box.current as HTMLDivElement;
    const measure = () => ({ width: element.clientWidth, height: element.clientHeight });
    const options = { ...optionsOf(drawn, palette), ...measure() };
    options.hooks = {
      ...options.hooks,
      setCursor: [({ cursor: { left = -1, top = -1 } }) => setCursor(left < 0 ? undefined : { left, top })],
      setSelect: [
        (it) => {
          const { left, width } = it.select;
          if (width > 0) zoom.current([it.posToVal(left, "x"), it.posToVal(left + width, "x")]);
        },
      ],
    };
    const made = new uPlot(options, dataOf(drawn), element);
    const observer = new ResizeObserver(() => made.width === element.clientWidth || made.setSize(measure()));
    observer.observe(element);
    setPlot(made);
    return () => {
      observer.disconnect();
      made.destroy();
    };
  }, [drawn, palette]);

  useEffect(() => {
    const index = drawn.lines.findIndex((line) => line.id === focus && line.role === "main");
    plot?.setSeries(index < 0 ? null : index + 1, { focus: true });
  }, [plot, drawn, focus]);

  const press = (event: KeyboardEvent) => {
    const { min = 0, max = 1 } = plot?.scales.x ?? {};
    const move = KEYS[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(move || event.key === "0")) return;
    event.preventDefault();
    onZoom(move && [min + move[0] * (max - min), max + move[1] * (max - min)]);
  };
  const beginDrag = () => {
    setDragging(true);
    addEventListener("mouseup", () => setTimeout(() => setDragging(false)), { once: true });
  };
  return (
    <div
      class="plot"
      role="application"
      aria-label={`Chart of ${label}. Plus and minus zoom, the arrows move, and zero shows all.`}
      // biome-ignore lint/a11y/noNoninteractiveTabindex: The keys zoom and move the chart.
      tabIndex={0}
      onKeyDown={press}
      onMouseDown={beginDrag}
      onDblClick={() => onZoom(undefined)}
      onMouseLeave={() => setCursor(undefined)}
    >
      <div ref={box} />
      {plot && cursor && !isDragging && <Readings plot={plot} picture={drawn} cursor={cursor} />}
    </div>
  );
}

/** The values and marks at the cursor. Of many lines it lists the nearest. */
function Readings({ plot, picture, cursor }: { plot: uPlot; picture: Picture; cursor: Cursor }) {
  const palette = usePalette();
  const at = plot.posToVal(cursor.left, "x");
  const { min = 0, max = 0 } = plot.scales.x ?? {};
  const pixelsFrom = (x: number) => Math.abs(plot.valToPos(x, "x") - cursor.left);
  const place = (x: number) => (picture.isTime ? duration(x) : number(x));
  const all = picture.lines
    .filter((line) => line.role !== "raw" && line.x.length)
    .map((line) => {
      const index = nearest(line.x, at);
      const [x, y] = [line.x[index] as number, line.y[index] ?? null];
      const isWithin = at >= (line.x[0] as number) && at <= (line.x.at(-1) as number);
      const top = plot.valToPos(picture.vertical.heightOf(y) ?? Number(y === null), "y");
      return { line, x, y, top, reported: line.reported[index] ?? null, isWithin };
    })
    .filter((it) => it.x >= min && it.x <= max)
    .filter((it) => it.isWithin || pixelsFrom(it.x) < 3 * NEAR_PIXELS)
    .sort((a, b) => Math.abs(a.top - cursor.top) - Math.abs(b.top - cursor.top));
  const readings = all.slice(0, MOST_READINGS).sort((a, b) => a.top - b.top);
  const marks = picture.marks
    .filter((mark) => pixelsFrom(placeOf(mark, picture.isTime)) < NEAR_PIXELS)
    .slice(-3);
  if (!readings.length && !marks.length) return null;
  const heading = readings.map((it) => it.x).sort((a, b) => pixelsFrom(a) - pixelsFrom(b))[0];
  const [left, top] = [plot.over.offsetLeft, plot.over.offsetTop];
  const isRight = left + cursor.left > plot.width / 2;
  const colorOf = ({ line }: (typeof all)[number]) => (line.role === "main" ? line.color : palette.bad);
  return (
    <>
      {readings.map((it) => (
        <span
          key={it.line}
          class="dot"
          style={{ left: left + plot.valToPos(it.x, "x"), top: top + it.top, background: colorOf(it) }}
        />
      ))}
      <div
        class="readings"
        role="tooltip"
        style={isRight ? { right: plot.width - left - cursor.left + 14 } : { left: left + cursor.left + 14 }}
      >
        {heading !== undefined && (
          <strong>{picture.isTime ? place(heading) : `Step ${place(heading)}`}</strong>
        )}
        {readings.map((it) => (
          <div key={it.line} class={it === all[0] && all.length > 1 ? "nearest" : undefined}>
            <Swatch color={colorOf(it)} />
            <span>{it.line.role === "main" ? it.line.label : `${it.line.label}, rolled back`}</span>
            {place(it.x) !== place(heading as number) && <small>at {place(it.x)}</small>}
            {it.y !== null && it.y !== it.reported && <small>smoothed {number(it.y)}</small>}
            <b>{it.reported === null ? "not finite" : number(it.reported, 5)}</b>
          </div>
        ))}
        {marks.map((mark) => (
          <p key={mark} style={{ color: palette.marks[mark.kind] }}>
            {mark.label}
          </p>
        ))}
      </div>
    </>
  );
}
