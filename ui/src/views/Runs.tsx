import { ArrowRight, Funnel, Layers, RefreshCw, Rocket, SearchX, X } from "lucide-preact";
import { useState } from "preact/hooks";
import { searchPath, toggled, useSettings, useTitle } from "../address";
import { useAction, useApi, useSite, useTable } from "../api";
import { defaultColumns, keysOf, sorted } from "../columns";
import { counted, naturally, number, quoted, splitKey } from "../format";
import { Command, Picker, SearchBox, Toggle } from "../parts/controls";
import { Badge } from "../parts/layout";
import { Empty, Message, Notice, Problems, Waiting } from "../parts/messages";
import { type Group, RunTable } from "../parts/RunTable";
import { Selection } from "../parts/Selection";
import { type Row, STATES, type Table } from "../types";

export function Runs() {
  useTitle("Runs");
  const { data, error } = useTable();
  const refresh = useAction<null>("refresh");
  if (!data) return <Waiting error={error} />;
  const live = data.runs.filter((run) => run.state === "running").length;
  return (
    <>
      <div class="heading">
        <h1>Runs</h1>
        <span class="muted" role="status">
          {counted(data.runs.length, "run")}
          {data.is_loading && " so far"}
          {live > 0 && `, ${live} running`}
        </span>
        <div class="actions">
          <button type="button" onClick={() => refresh.mutate(null)} title="Read every run again">
            <RefreshCw class={refresh.isPending || data.is_loading ? "turning" : undefined} />
            Refresh
          </button>
        </div>
      </div>
      <StorageProblems table={data} error={error} />
      {Object.entries(data.unreadable).map(([name, text]) => (
        <Notice mild key={name}>
          <b>{name}</b> cannot be read. <Message text={text} />
        </Notice>
      ))}
      {data.runs.length ? (
        <Filtered runs={data.runs} />
      ) : data.is_loading ? (
        <Waiting error={null} />
      ) : (
        !data.error && <FirstSteps />
      )}
    </>
  );
}

export function StorageProblems({ table, error }: { table: Table; error: Error | null }) {
  const rest = table.runs.length ? " This is what was last read." : "";
  return (
    <>
      <Problems error={error} />
      {table.error && (
        <Notice>{`The storage cannot be read, and will be tried again.${rest} ${table.error}`}</Notice>
      )}
    </>
  );
}

const FIRST_SCRIPT = `from determined_lite import core

with core.init(hparams={"lr": 0.1}) as ctx:
    for step in range(1, 101):
        ctx.train.report_training_metrics(step, {"loss": 1 / step})`;

function FirstSteps() {
  const storage = useSite()?.storage ?? "";
  return (
    <Empty icon={Rocket} title="No runs here yet">
      <p>
        Save this as <code>train.py</code>:
      </p>
      <Command text={FIRST_SCRIPT} />
      <p>Start it, and it appears on this page:</p>
      <Command text={`det-lite run --storage ${quoted(storage)} -- python train.py`} />
      <p>
        If your runs are elsewhere, start <code>det-lite ui --storage URL</code>.
      </p>
    </Empty>
  );
}

function grouped(runs: Row[]): Group[] {
  const groups = [...Map.groupBy(runs, (run) => run.experiment)];
  if (groups.every(([name]) => name === null)) return [{ id: "", runs }];
  return groups.map(([name, members]) => ({
    id: name ?? "",
    title: name ?? "Single runs",
    runs: members,
    aside: name !== null && (
      <a href={searchPath(name)}>
        Open the search <ArrowRight />
      </a>
    ),
  }));
}

function Filtered({ runs }: { runs: Row[] }) {
  const [settings, change] = useSettings();
  const [selected, select] = useState<string[]>([]);
  const [states, tags, conditions] = [
    settings.getAll("state"),
    settings.getAll("tag"),
    settings.getAll("hparam"),
  ];
  const text = settings.get("q") ?? "";
  const order = settings.get("sort") ?? "-started";
  const matching = useApi<string[] | null>("matching", { hparam: conditions }, conditions.length ? runs : []);
  const meeting = matching.data && conditions.length ? new Set(matching.data) : null;
  const words = text.toLowerCase().split(/\s+/);
  const found = runs.filter((run) => {
    const haystack = [run.name, run.display_name, run.experiment, run.note, ...run.tags]
      .join(" ")
      .toLowerCase();
    return (
      words.every((word) => haystack.includes(word)) &&
      (!states.length || states.includes(run.state)) &&
      tags.every((tag) => run.tags.includes(tag)) &&
      (!meeting || meeting.has(run.name))
    );
  });
  const columns = settings.has("column")
    ? settings.getAll("column").filter((key) => key.includes("."))
    : defaultColumns(found.length > 1 ? found : runs);
  const isGrouped = !settings.has("flat");
  const listed = sorted(found, order);
  const count = (test: (run: Row) => boolean) => runs.filter(test).length;
  const chips = Object.entries({ state: states, tag: tags, hparam: conditions });
  const addCondition = (event: KeyboardEvent) => {
    const input = event.currentTarget as HTMLInputElement;
    if (event.key !== "Enter" || !input.value.trim()) return;
    change({ hparam: [...new Set([...conditions, input.value.trim()])] });
    input.value = "";
  };
  return (
    <>
      <div class="toolbar">
        <SearchBox label="Search runs" value={text} onChange={(q) => change({ q })} />
        <label class="field">
          <Funnel />
          <input aria-label="Filter by hparam" placeholder="Filter, as in lr<0.01" onKeyDown={addCondition} />
          <kbd aria-hidden>↵</kbd>
        </label>
        <Picker
          label="State"
          chosen={states}
          onToggle={(state) => change({ state: toggled(states, state) })}
          options={STATES.map((state) => ({
            value: state,
            label: <Badge state={state} />,
            count: count((run) => run.state === state),
          })).filter((option) => option.count)}
        />
        <Picker
          label="Tags"
          chosen={tags}
          onToggle={(tag) => change({ tag: toggled(tags, tag) })}
          options={[
            ...Map.groupBy(
              runs.flatMap((run) => run.tags),
              (tag) => tag,
            ),
          ]
            .map(([tag, uses]) => ({ value: tag, label: tag, count: uses.length }))
            .sort((a, b) => naturally(a.value, b.value))}
        />
        <span class="spacer" />
        {runs.some((run) => run.experiment) && (
          <Toggle on={isGrouped} onChange={(on) => change({ flat: on ? null : 1 })}>
            <Layers />
            Group by experiment
          </Toggle>
        )}
        <Picker
          label="Columns"
          chosen={columns}
          onToggle={(key) => change({ column: columns.join() === key ? "none" : toggled(columns, key) })}
          options={keysOf(runs)
            .sort(naturally)
            .map((key) => ({
              value: key,
              label: (
                <>
                  <span class="muted">{splitKey(key)[0]}</span> {splitKey(key)[1]}
                </>
              ),
            }))}
        />
      </div>
      {(text || chips.some(([, values]) => values.length)) && (
        <div class="chips">
          {chips.flatMap(([name, values]) =>
            values.map((value) => (
              <button
                type="button"
                key={name + value}
                aria-label={`Remove the filter ${value}`}
                onClick={() => change({ [name]: toggled(values, value) })}
              >
                <span class="muted">{name}</span> {value} <X />
              </button>
            )),
          )}
          <span class="muted">
            {number(found.length)} of {counted(runs.length, "run")}
          </span>
        </div>
      )}
      {conditions.length > 0 && <Problems error={matching.error} />}
      <Selection names={selected} onClear={() => select([])} />
      {found.length ? (
        <div class="card">
          <RunTable
            groups={isGrouped ? grouped(listed) : [{ id: "", runs: listed }]}
            columns={columns}
            order={order}
            onOrder={(sort) => change({ sort })}
            selected={selected}
            onSelect={select}
          />
        </div>
      ) : (
        <Empty icon={SearchX} title="No run matches">
          <a href="/">Clear the filters</a>
        </Empty>
      )}
    </>
  );
}
