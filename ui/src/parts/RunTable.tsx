import { ArrowDown, ArrowUp, ChevronDown, ChevronRight, TriangleAlert } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { runPath, toggled } from "../address";
import { isSetting, largerIsBetter } from "../columns";
import { ago, counted, exact, moment, number, shown, splitKey, titleOf } from "../format";
import type { Row } from "../types";
import { Badge, Progress } from "./layout";

export interface Group {
  id: string;
  title?: string;
  aside?: ComponentChildren;
  runs: Row[];
}

interface Props {
  groups: Group[];
  columns: string[];
  order: string;
  onOrder: (order: string) => void;
  selected: string[];
  onSelect: (names: string[]) => void;
  /** What comes before a run's name, such as its rank. */
  prefix?: (run: Row) => ComponentChildren;
  onHover?: (name: string | undefined) => void;
}

const MORE_ROWS = 200;
// So few are not worth a click.
const FEW_ROWS = 3;
const FIXED_COLUMNS = 6;

export function RunTable(props: Props) {
  const { groups, columns, order, onOrder } = props;
  const all = groups.flatMap((group) => group.runs);
  const heading = (key: string, label: ComponentChildren, startsLarge = false, kind?: string) => {
    const direction = order === key ? "ascending" : order === `-${key}` ? "descending" : undefined;
    const descends = direction ? direction === "ascending" : startsLarge;
    return (
      <th key={key} scope="col" class={kind} aria-sort={direction}>
        <button type="button" onClick={() => onOrder(descends ? `-${key}` : key)}>
          <span>{label}</span>
          {direction && (direction === "ascending" ? <ArrowUp /> : <ArrowDown />)}
        </button>
      </th>
    );
  };
  const label = ([group, name]: [string, string]) => (
    <>
      <small>{group === "hparams" ? "hparam" : group}</small> {name}
    </>
  );
  return (
    <div class="scroller">
      <table class="runs">
        <thead>
          <tr>
            <th class="check">
              <Checkbox {...props} runs={all} label="Select all" />
            </th>
            {heading("name", "Run")}
            {heading("state", "State")}
            {heading("progress", "Progress", true)}
            {heading("steps_completed", "Step", true, "number")}
            {columns.map((key) => heading(key, label(splitKey(key)), largerIsBetter(all, key), "number"))}
            {heading("updated", "Updated", true, "number")}
          </tr>
        </thead>
        {groups.map((group) => (
          <Rows {...props} key={group.id} group={group} firstRows={group.id && groups.length > 1 ? 10 : 50} />
        ))}
      </table>
    </div>
  );
}

function Checkbox({ runs, label, selected, onSelect }: Props & { runs: Row[]; label: string }) {
  const names = new Set(runs.map((run) => run.name));
  const others = selected.filter((name) => !names.has(name));
  const count = selected.length - others.length;
  return (
    <input
      type="checkbox"
      aria-label={label}
      checked={count > 0 && count === names.size}
      indeterminate={count > 0 && count < names.size}
      onChange={() => onSelect(count === names.size ? others : [...others, ...names])}
    />
  );
}

function Rows(props: Props & { group: Group; firstRows: number }) {
  const { group, columns, selected } = props;
  const [isOpen, setOpen] = useState(true);
  const [more, setMore] = useState(0);
  const limit = props.firstRows + more;
  const visible = isOpen ? group.runs.slice(0, group.runs.length > limit + FEW_ROWS ? limit : undefined) : [];
  const hidden = group.runs.length - visible.length;
  const span = columns.length + FIXED_COLUMNS - 1;
  return (
    <tbody onMouseLeave={() => props.onHover?.(undefined)}>
      {group.title && (
        <tr class="group">
          <td class="check">
            <Checkbox {...props} runs={group.runs} label={`Select all of ${group.title}`} />
          </td>
          <th colSpan={span} scope="rowgroup">
            <div>
              <button type="button" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
                {isOpen ? <ChevronDown /> : <ChevronRight />}
                {group.title}
              </button>
              <span class="muted">{counted(group.runs.length, "run")}</span>
              {group.aside}
            </div>
          </th>
        </tr>
      )}
      {visible.map((run) => (
        <tr
          key={run.name}
          class={selected.includes(run.name) ? "selected" : undefined}
          onMouseEnter={() => props.onHover?.(run.name)}
        >
          <td class="check">
            <input
              type="checkbox"
              aria-label={`Select ${run.name}`}
              checked={selected.includes(run.name)}
              onChange={() => props.onSelect(toggled(selected, run.name))}
            />
          </td>
          <th scope="row">
            <div>
              {props.prefix?.(run)}
              <a href={runPath(run.name)} title={[run.name, run.note].filter(Boolean).join("\n")}>
                {titleOf(run)}
              </a>
              {run.warnings.length > 0 && <TriangleAlert class="warn" aria-label="Partly damaged" />}
              {run.tags.map((tag) => (
                <span class="tag" key={tag}>
                  {tag}
                </span>
              ))}
            </div>
          </th>
          <td>
            <Badge state={run.state} />
            {run.attempts > 1 && (
              <a
                class="attempts"
                href={runPath(run.name, "attempts")}
                title={counted(run.attempts, "attempt")}
              >
                ×{run.attempts}
              </a>
            )}
          </td>
          <td>
            <Progress run={run} />
          </td>
          <td class="number">{run.steps_completed != null && number(run.steps_completed)}</td>
          {columns.map((key) => (
            <td key={key} class={isSetting(key) ? "number setting" : "number"} title={exact(run.values[key])}>
              {key in run.values ? shown(run.values[key]) : <span class="faint">–</span>}
            </td>
          ))}
          <td class="number muted" title={moment(run.updated)}>
            {ago(run.updated)}
          </td>
        </tr>
      ))}
      {isOpen && hidden > 0 && (
        <tr class="more">
          <td class="check" />
          <td colSpan={span}>
            <button type="button" class="link" onClick={() => setMore(more + MORE_ROWS)}>
              Show {hidden > MORE_ROWS ? `${MORE_ROWS} of ${number(hidden)}` : hidden} more
            </button>
          </td>
        </tr>
      )}
    </tbody>
  );
}
