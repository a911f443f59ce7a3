import { keepPreviousData, useQuery } from "@tanstack/preact-query";
import { Image } from "lucide-preact";
import { useEffect, useMemo } from "preact/hooks";
import { numberIn, useSettings } from "../../address";
import { request, useApi } from "../../api";
import { brief, counted, exact, number, shown } from "../../format";
import { Slider } from "../../parts/controls";
import { Card } from "../../parts/layout";
import { Empty, Problems, Waiting } from "../../parts/messages";
import type { Listing, MediaItem, Row } from "../../types";

interface Histogram {
  edges: number[];
  counts: number[];
  not_finite: number;
}
type Content = Blob | { text: string } | { columns: string[]; rows: unknown[][] } | Histogram;

const MOST_ROWS = 500;

export function Media({ run }: { run: Row }) {
  const [settings, change] = useSettings();
  const { data, error } = useApi<Listing<MediaItem>>("media", { run: run.name }, [run]);
  if (!data) return <Waiting error={error} />;
  if (!data.items.length) {
    return (
      <Empty icon={Image} title="No media">
        <p>
          The images, texts, tables and histograms of <code>ctx.train.report_media()</code> appear here.
        </p>
      </Empty>
    );
  }
  const steps = [...new Set(data.items.map((item) => item.step))];
  const wanted = numberIn(settings, "step") ?? Infinity;
  const index = Math.max(
    steps.findLastIndex((step) => step <= wanted),
    0,
  );
  const step = steps[index] as number;
  // At its right end the slider stays with the newest step.
  const move = (to: number) => change({ step: to < steps.length - 1 ? steps[to] : null });
  return (
    <>
      <Problems error={error} warnings={data.warnings} />
      <div class="slider steps">
        Step
        <Slider label="Step" value={index} max={steps.length - 1} step={1} text={`${step}`} onChange={move} />
        <b aria-hidden>{number(step)}</b>
      </div>
      <div class="tiles media">
        {[...Map.groupBy(data.items, (item) => item.name)].map(([name, items]) => {
          const item = items.findLast((it) => it.step <= step);
          return (
            <Card
              key={name}
              title={name}
              aside={item && <small class="muted">step {number(item.step)}</small>}
            >
              {item ? <Item run={run.name} item={item} /> : <p class="muted padded">None up to this step.</p>}
            </Card>
          );
        })}
      </div>
    </>
  );
}

function Item({ run, item }: { run: string; item: MediaItem }) {
  const { data, error } = useQuery({
    queryKey: ["media-file", run, item.file],
    queryFn: async ({ signal }): Promise<Content> => {
      const response = await request("media-file", { run, file: item.file }, { signal });
      return item.kind === "image" ? response.blob() : response.json();
    },
    placeholderData: keepPreviousData,
    staleTime: Infinity,
  });
  if (!data) return <Waiting error={error} />;
  if (data instanceof Blob) return <Picture blob={data} label={`${item.name} at step ${item.step}`} />;
  if ("text" in data) return <pre class="text">{data.text}</pre>;
  if ("edges" in data) return <Bars {...data} />;
  return (
    <div class="scroller">
      <table>
        <thead>
          <tr>
            {data.columns.map((name) => (
              <th key={name} scope="col">
                {name}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {data.rows.slice(0, MOST_ROWS).map((row) => (
            <tr key={row}>
              {row.map((cell, index) => (
                <td key={data.columns[index]} class="wrap" title={exact(cell)}>
                  {shown(cell)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {data.rows.length > MOST_ROWS && (
        <p class="muted padded">
          <code>det-lite media</code> downloads all {number(data.rows.length)} rows.
        </p>
      )}
    </div>
  );
}

function Picture({ blob, label }: { blob: Blob; label: string }) {
  const address = useMemo(() => URL.createObjectURL(blob), [blob]);
  useEffect(() => () => URL.revokeObjectURL(address), [address]);
  return (
    <img
      src={address}
      alt={label}
      onLoad={({ currentTarget: image }) => image.classList.toggle("enlarged", image.naturalWidth < 200)}
    />
  );
}

function Bars({ edges, counts, not_finite }: Histogram) {
  const most = Math.max(...counts, 1);
  const edge = (index: number) => Number(edges[index] ?? 0);
  return (
    <div class="histogram">
      <div role="img" aria-label="Histogram">
        {counts.map((count, index) => (
          <span
            key={edge(index)}
            style={{ height: `${(100 * count) / most}%` }}
            title={`${counted(count, "value")} from ${number(edge(index))} to ${number(edge(index + 1))}`}
          />
        ))}
      </div>
      <div class="ruler">
        {[0, 0.5, 1].map((share) => (
          <span key={share}>{brief(Number(edge(Math.round(share * counts.length)).toPrecision(3)))}</span>
        ))}
      </div>
      {not_finite > 0 && <p class="bad">{counted(not_finite, "value")} NaN or infinite</p>}
    </div>
  );
}
