import { GitCompareArrows, X } from "lucide-preact";
import { useState } from "preact/hooks";
import { runPath, toggled, useSettings, useTitle } from "../address";
import { useApi, useTable } from "../api";
import { ChartGrid } from "../charts/ChartGrid";
import { differs, isSetting, keysOf, largerIsBetter, sorted } from "../columns";
import { counted, exact, naturally, number, shown, splitKey, titleOf } from "../format";
import { Picker, Select, Toggle } from "../parts/controls";
import { Badge, Card, Swatch } from "../parts/layout";
import { Empty, Problems, Waiting } from "../parts/messages";
import { MOST_COMPARED } from "../parts/Selection";
import { seriesColor, usePalette } from "../theme";
import type { Diff, Mark, Row } from "../types";
import { StorageProblems } from "./Runs";

const NO_MARKS: Mark[] = [];

export function Compare() {
  useTitle("Compare");
  const [settings, change] = useSettings();
  const [focus, setFocus] = useState<string>();
  const palette = usePalette();
  const { data, error } = useTable();
  if (!data) return <Waiting error={error} />;
  const names = [...new Set(settings.getAll("run"))].slice(0, MOST_COMPARED);
  const runs = names.flatMap((name) => data.runs.find((run) => run.name === name) ?? []);
  const missing = data.is_loading ? [] : names.filter((name) => !runs.some((run) => run.name === name));
  const colors = runs.map((_, index) => seriesColor(palette, index));
  const toggle = (name: string) => change({ run: toggled(names, name) });
  return (
    <>
      <div class="heading">
        <h1>Compare</h1>
        <span class="muted">{counted(runs.length, "run")}</span>
        <div class="actions">
          <Picker
            label="Choose runs"
            chosen={names}
            onToggle={toggle}
            options={sorted(data.runs, "-started").map((run) => ({ value: run.name, label: titleOf(run) }))}
          />
        </div>
      </div>
      <StorageProblems table={data} error={error} />
      <Problems warnings={missing.map((name) => data.unreadable[name] ?? `There is no run ${name} here.`)} />
      {runs.length ? (
        <>
          <ul class="compared" onMouseLeave={() => setFocus(undefined)}>
            {runs.map((run, index) => (
              <li key={run.name} onMouseEnter={() => setFocus(run.name)}>
                <Swatch color={colors[index] as string} />
                <a
                  href={runPath(run.name)}
                  onFocus={() => setFocus(run.name)}
                  onBlur={() => setFocus(undefined)}
                >
                  {titleOf(run)}
                </a>
                <button
                  type="button"
                  class="icon"
                  aria-label={`Leave out ${run.name}`}
                  onClick={() => toggle(run.name)}
                >
                  <X />
                </button>
              </li>
            ))}
          </ul>
          <ChartGrid runs={runs} colors={colors} marks={NO_MARKS} focus={focus} />
          <Values runs={runs} colors={colors} />
          {runs.length > 1 && <Code runs={runs} />}
        </>
      ) : (
        <Empty icon={GitCompareArrows} title="Nothing to compare yet">
          <p>
            Choose runs above, or select some in the <a href="/">table</a>.
          </p>
        </Empty>
      )}
    </>
  );
}

function Values({ runs, colors }: { runs: Row[]; colors: string[] }) {
  const [settings, change] = useSettings();
  const showsAll = settings.has("all") || runs.length < 2;
  const keys = keysOf(runs)
    .filter((key) => showsAll || differs(runs, key))
    .sort((a, b) => Number(isSetting(b)) - Number(isSetting(a)) || naturally(a, b));
  const isBest = (run: Row, key: string) =>
    key.startsWith("best.") &&
    run.values[key] === sorted(runs, largerIsBetter(runs, key) ? `-${key}` : key)[0]?.values[key];
  const kind = (run: Row, key: string) =>
    isBest(run, key)
      ? "best"
      : isSetting(key) && run.values[key] !== runs[0]?.values[key]
        ? "changed"
        : undefined;
  const aside = (
    <Toggle on={!showsAll} onChange={(on) => change({ all: on ? null : 1 })}>
      Only differences
    </Toggle>
  );
  return (
    <Card title="Hparams and results" aside={aside}>
      <div class="scroller">
        <table class="values">
          <thead>
            <tr>
              <td />
              {runs.map((run, index) => (
                <th key={run.name} scope="col">
                  <Swatch color={colors[index] as string} /> {titleOf(run)}
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            <tr>
              <th scope="row">state</th>
              {runs.map((run) => (
                <td key={run.name}>
                  <Badge state={run.state} />{" "}
                  <span class="muted">at step {number(run.steps_completed ?? 0)}</span>
                </td>
              ))}
            </tr>
            {keys.map((key) => (
              <tr key={key}>
                <th scope="row">
                  <span class="muted">{splitKey(key)[0]}</span> {splitKey(key)[1]}
                </th>
                {runs.map((run) => (
                  <td key={run.name} title={exact(run.values[key])}>
                    {key in run.values ? (
                      <span class={kind(run, key)}>{(isSetting(key) ? exact : shown)(run.values[key])}</span>
                    ) : (
                      <span class="faint">–</span>
                    )}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </Card>
  );
}

function Code({ runs }: { runs: Row[] }) {
  const [settings, change] = useSettings();
  const side = (name: string, index: number) =>
    runs.find((run) => run.name === settings.get(name)) ?? (runs[index] as Row);
  const [first, second] = [side("first", 0), side("second", 1)];
  const { data, error } = useApi<Diff>("diff", { first: first.name, second: second.name }, [first, second]);
  const options = runs.map((run): [string, string] => [run.name, titleOf(run)]);
  const changes = Object.entries({ ...data?.settings, ...data?.code, ...data?.environment });
  const files = Object.entries(data?.files ?? {});
  const aside = (
    <div class="actions">
      <Select
        label="From"
        value={first.name}
        options={options}
        onChange={(name) => change({ first: name })}
      />
      <span class="muted">to</span>
      <Select
        label="To"
        value={second.name}
        options={options}
        onChange={(name) => change({ second: name })}
      />
    </div>
  );
  return (
    <Card title="Code and environment" aside={aside}>
      {!data && <Waiting error={error} />}
      {changes.length > 0 && (
        <div class="scroller">
          <table class="values changes">
            <tbody>
              {changes.map(([name, [before, after]]) => (
                <tr key={name}>
                  <th scope="row">{name}</th>
                  <td>
                    <del>{exact(before)}</del>
                  </td>
                  <td>
                    <ins>{exact(after)}</ins>
                  </td>
                </tr>
              ))}
            </tbody>
          </table>
        </div>
      )}
      {data && !files.length && (
        <p class="muted padded">
          {data.files ? "The source files are the same." : "A run has stored no source files."}
        </p>
      )}
      {files.map(([path, text]) => (
        <details key={path} class="diff" open={files.length < 6}>
          <summary>{path}</summary>
          <pre>
            {text
              .replace(/^--- .*\n\+\+\+ .*\n/, "")
              .trimEnd()
              .split("\n")
              .map((line) => (
                <span key={line} class={{ "+": "added", "-": "removed", "@": "hunk" }[line.charAt(0)]}>
                  {line}
                </span>
              ))}
          </pre>
        </details>
      ))}
    </Card>
  );
}
