import { useMemo, useState } from "preact/hooks";
import { runPath, useSettings, useTitle } from "../address";
import { useApi, useTable } from "../api";
import { dimensionOf } from "../charts/dimensions";
import { MetricChart } from "../charts/MetricChart";
import { ChartToolbar } from "../charts/settings";
import { Parallel, Scatter } from "../charts/trials";
import { sorted } from "../columns";
import { duration, number, shown, titleOf } from "../format";
import { Badge, Card, Stat, Swatch } from "../parts/layout";
import { Problems, Waiting } from "../parts/messages";
import { RunTable } from "../parts/RunTable";
import { MOST_COMPARED, Selection } from "../parts/Selection";
import { seriesColor, usePalette } from "../theme";
import type { Search as Description, Mark, Row } from "../types";
import { StorageProblems } from "./Runs";

const COLORED_TRIALS = 5;

export function Search() {
  const name = useSettings()[0].get("name") ?? "";
  useTitle(name);
  const table = useTable();
  const runs = table.data?.runs.filter((run) => run.experiment === name) ?? [];
  const { data, error } = useApi<Description>(
    "search",
    { name },
    runs,
    (it) => it.state === "running" || it.state === "unfinished",
  );
  if (!data || !table.data) return <Waiting error={error ?? table.error} />;

  return (
    <>
      <nav class="crumbs" aria-label="Breadcrumb">
        <a href="/searches">Searches</a>
      </nav>
      <div class="heading">
        <h1>{name}</h1>
        <Badge state={data.state} />
      </div>
      <StorageProblems table={table.data} error={table.error ?? error} />
      <Problems warnings={data.faults} />
      <Results search={data} trials={runs.filter((run) => (run.trial ?? 0) > data.skipped)} />
    </>
  );
}

function Results({ search, trials }: { search: Description; trials: Row[] }) {
  const [settings, change] = useSettings();
  const [selected, select] = useState<string[]>([]);
  const [focus, onFocus] = useState<string>();
  const palette = usePalette();
  const key = `best.${search.metric}`;
  const bestFirst = search.smaller_is_better ? key : `-${key}`;
  const order = settings.get("sort") ?? bestFirst;
  const runs = sorted(trials, bestFirst);
  const ranks = new Map(runs.map((run, index) => [run, index]));
  const rankOf = (run: Row) => ranks.get(run) ?? 0;
  const colorOf = (run: Row) =>
    rankOf(run) < COLORED_TRIALS ? seriesColor(palette, rankOf(run)) : palette.faint;
  const drawn = runs.slice(0, MOST_COMPARED);
  const best = runs.find((run) => run.name === search.best) ?? runs.find((run) => key in run.values);
  const score = dimensionOf(runs, key, `best ${search.metric}`, "score");
  const hparams = Object.entries(search.searched).map(([name, kind]) =>
    dimensionOf(runs, `hparams.${name}`, name, kind),
  );
  const marks = useMemo(
    () =>
      search.rungs.map(
        (step): Mark => ({
          kind: "rung",
          step,
          time: 0,
          label: `Rung at ${number(step)} ${search.time_metric ?? "steps"}`,
        }),
      ),
    [search.rungs, search.time_metric],
  );
  const figure = { runs, colorOf, focus, onFocus };
  const count = (state: string) => runs.filter((run) => run.state === state).length;
  const steps = runs.reduce((sum, run) => sum + (run.steps_completed ?? 0), 0);
  const span = Math.max(...runs.map((run) => run.updated)) - Math.min(...runs.map((run) => run.started));
  return (
    <>
      <div class="stats">
        <Stat
          label={`Best ${search.metric}`}
          detail={best && <a href={runPath(best.name)}>{titleOf(best)}</a>}
        >
          {shown(best?.values[key] ?? "–")}
        </Stat>
        <Stat label="Trials" detail={`${count("running")} running, ${count("stopped-early")} stopped early`}>
          {runs.length} <span class="muted">of {Math.max(search.planned, runs.length)}</span>
        </Stat>
        <Stat
          label="Searcher"
          detail={marks.length ? `Rungs at ${search.rungs.map((it) => number(it)).join(" · ")}` : undefined}
        >
          {search.searcher}
        </Stat>
        <Stat label="Steps in all" detail={runs.length ? `In ${duration(span)}` : undefined}>
          {number(steps)}
        </Stat>
      </div>
      {runs.length > 0 && (
        <>
          <ChartToolbar marks={marks} />
          <div class="pair">
            <MetricChart
              runs={drawn}
              colors={drawn.map(colorOf)}
              name={search.metric}
              groups={["validation"]}
              stepMetric={search.time_metric}
              marks={marks}
              focus={focus}
              isWide
            />
            {hparams.length > 0 && (
              <Card title="Parallel coordinates">
                <Parallel {...figure} dimensions={[...hparams, score]} />
              </Card>
            )}
          </div>
          {runs.length > drawn.length && (
            <p class="muted">The curves are those of the best {drawn.length} trials.</p>
          )}
          <div class="tiles">
            {best &&
              hparams.map((hparam) => (
                <Card
                  key={hparam.key}
                  title={hparam.label}
                  aside={<small class="muted">against {score.label}</small>}
                >
                  <Scatter {...figure} hparam={hparam} score={score} />
                </Card>
              ))}
          </div>
          <Selection names={selected} onClear={() => select([])} />
          <Card title="Leaderboard">
            <RunTable
              groups={[{ id: "", runs: sorted(runs, order) }]}
              columns={[key, ...hparams.map((it) => it.key)]}
              order={order}
              onOrder={(sort) => change({ sort })}
              selected={selected}
              onSelect={select}
              onHover={onFocus}
              prefix={(run) => (
                <>
                  <span class="rank">{rankOf(run) + 1}</span>
                  <Swatch color={colorOf(run)} />
                </>
              )}
            />
          </Card>
        </>
      )}
    </>
  );
}
