import { Activity, ChartLine } from "lucide-preact";
import { useSettings } from "../address";
import { useApi } from "../api";
import { SearchBox } from "../parts/controls";
import { Empty, Problems, Waiting } from "../parts/messages";
import type { Listing, Mark, MetricName, Row } from "../types";
import { MetricChart } from "./MetricChart";
import { inOrder } from "./names";
import { ChartToolbar } from "./settings";

interface Props {
  runs: Row[];
  marks: Mark[];
  colors?: string[];
  focus?: string;
  isSystem?: boolean;
}

/** A chart for each metric. For one run, the groups that have a metric share its chart. */
export function ChartGrid({ isSystem = false, ...props }: Props) {
  const [settings, change] = useSettings();
  const { runs, colors } = props;
  const { data, error } = useApi<Listing<MetricName>>(
    "metrics",
    { run: runs.map((it) => it.name) },
    runs,
    true,
  );
  if (!data) return <Waiting error={error} />;
  const wanted = settings.get("metric") ?? "";
  const metrics = inOrder(data.items.filter((metric) => metric.is_system === isSystem));
  // A run's own page has its warnings at the top.
  const warnings = data.warnings.filter((text) => colors || !runs[0]?.warnings.includes(text));
  const charts = Map.groupBy(
    metrics.filter(({ group, name }) => `${group} ${name}`.toLowerCase().includes(wanted.toLowerCase())),
    ({ group, name }) => (colors ? `${group}.${name}` : name),
  );
  return (
    <>
      <Problems error={error} warnings={warnings} />
      {metrics.length ? (
        <ChartToolbar marks={props.marks} isSystem={isSystem}>
          <SearchBox label="Find a metric" value={wanted} onChange={(metric) => change({ metric })} />
        </ChartToolbar>
      ) : data.warnings.length ? (
        <Empty icon={ChartLine} title="No metrics can be read" />
      ) : isSystem ? (
        <Empty icon={Activity} title="No system metrics">
          <p>
            Call <code>ctx.profiler.on()</code> to record the load of CPUs, GPUs, memory, disks and the
            network.
          </p>
        </Empty>
      ) : (
        <Empty icon={ChartLine} title="No metrics yet">
          <p>
            What <code>ctx.train.report_training_metrics()</code> is given appears here.
          </p>
        </Empty>
      )}
      {metrics.length > 0 && !charts.size && <Empty icon={ChartLine} title="No metric has such a name" />}
      <div class={charts.size === 4 ? "charts square" : "charts"}>
        {[...charts].map(([key, alike]) => (
          <MetricChart
            {...props}
            key={key}
            name={alike[0]?.name ?? ""}
            groups={[...new Set(alike.map(({ group }) => group))]}
            isSystem={isSystem}
            isWide={charts.size === 1}
          />
        ))}
      </div>
    </>
  );
}
