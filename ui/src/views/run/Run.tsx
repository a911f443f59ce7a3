import { CircleStop, GitFork, Pencil } from "lucide-preact";
import { useState } from "preact/hooks";
import { runPath, searchPath, useTitle } from "../../address";
import { encode, useApi, useCanWrite, useRun } from "../../api";
import { ChartGrid } from "../../charts/ChartGrid";
import { keysOf } from "../../columns";
import { ago, counted, duration, moment, number, percent, shown, splitKey, titleOf } from "../../format";
import { EditDialog, StopDialog } from "../../parts/dialogs";
import { Badge, Progress, Stat } from "../../parts/layout";
import { Notice, Problems, Waiting } from "../../parts/messages";
import type { Attempt, Details, Listing, Mark, Row } from "../../types";
import { About } from "./About";
import { Attempts, totals } from "./Attempts";
import { Checkpoints } from "./Checkpoints";
import { Logs } from "./Logs";
import { Media } from "./Media";

const TABS = ["charts", "attempts", "checkpoints", "logs", "media", "system", "details"];
const NO_MARKS: Mark[] = [];

export function Run({ name = "", tab = "" }: { name?: string; tab?: string }) {
  const { data, error } = useRun(name);
  useTitle(data ? titleOf(data) : name);
  return (
    <>
      <nav class="crumbs" aria-label="Breadcrumb">
        <a href="/">Runs</a>
        {data?.experiment && <a href={searchPath(data.experiment)}>{data.experiment}</a>}
      </nav>
      {data ? (
        <Page key={name} run={data} tab={TABS.includes(tab) ? tab : "charts"} error={error} />
      ) : (
        <Waiting error={error} />
      )}
    </>
  );
}

function Page({ run, tab, error }: { run: Row; tab: string; error: Error | null }) {
  const details = useApi<Details>("details", { run: run.name }, [run], (it) => it.is_loading);
  const attempts = useApi<Listing<Attempt>>("attempts", { run: run.name }, [run]);
  const marks = details.data?.marks ?? NO_MARKS;
  const last = attempts.data?.items.at(-1);
  const hang = last?.hangs.findLast((it) => !it.recovered);
  const trouble =
    run.state === "failed"
      ? `The run failed: ${last?.reason ?? "…"}`
      : hang && run.state === "running" && `It hangs: ${hang.summary}`;
  const counts: Record<string, number> = { attempts: run.attempts, checkpoints: run.checkpoints };
  const withAttempts = (View: typeof Logs) =>
    attempts.data ? <View run={run} attempts={attempts.data.items} /> : <Waiting error={attempts.error} />;
  return (
    <>
      <Heading run={run} details={details.data} />
      <Problems error={error} warnings={[...run.warnings, ...(details.data?.warnings ?? [])]} />
      {trouble && tab !== "logs" && (
        <Notice>
          {trouble} · <a href={runPath(run.name, "logs")}>See the {hang ? "stacks" : "logs"}</a>
        </Notice>
      )}
      <Stats run={run} attempts={attempts.data?.items} />
      <nav class="tabs" aria-label="Views of the run">
        {TABS.map((name) => (
          <a key={name} href={runPath(run.name, name)} aria-current={name === tab ? "page" : undefined}>
            {name}
            {name in counts && <span class="count">{counts[name]}</span>}
          </a>
        ))}
      </nav>
      {tab === "charts" && <ChartGrid runs={[run]} marks={marks} />}
      {tab === "attempts" && <Problems warnings={attempts.data?.warnings} />}
      {tab === "attempts" && withAttempts(Attempts)}
      {tab === "checkpoints" && <Checkpoints run={run} />}
      {tab === "logs" && withAttempts(Logs)}
      {tab === "media" && <Media run={run} />}
      {tab === "system" && <ChartGrid runs={[run]} marks={marks} isSystem />}
      {tab === "details" &&
        (details.data ? <About run={run} details={details.data} /> : <Waiting error={details.error} />)}
    </>
  );
}

function Heading({ run, details }: { run: Row; details: Details | undefined }) {
  const [dialog, setDialog] = useState<"edit" | "stop">();
  const canWrite = useCanWrite();
  const close = () => setDialog(undefined);
  const isStopping = run.state === "running" && details?.stop_requested;
  const parent = details?.parent;
  return (
    <div>
      <div class="heading">
        <h1>{titleOf(run)}</h1>
        <Badge state={run.state} />
        {run.tags.map((tag) => (
          <a class="tag" key={tag} href={`/${encode({ tag })}`}>
            {tag}
          </a>
        ))}
        {canWrite && (
          <div class="actions">
            <button type="button" onClick={() => setDialog("edit")}>
              <Pencil />
              Edit
            </button>
            {run.state === "running" && (
              <button type="button" class="stop" disabled={isStopping} onClick={() => setDialog("stop")}>
                <CircleStop />
                {isStopping ? "Stopping" : "Stop"}
              </button>
            )}
          </div>
        )}
      </div>
      <p class="byline">
        {run.display_name && <span>{run.name}</span>}
        <span>Started {moment(run.started)}</span>
        <span title={moment(run.updated)}>Updated {ago(run.updated)}</span>
        {run.status && !["completed", "stopped-early"].includes(run.state) && <span>{run.status}</span>}
        {parent && (
          <span>
            <GitFork /> Forked from{" "}
            {parent.is_here ? <a href={runPath(parent.run)}>{parent.run}</a> : parent.run} at step{" "}
            {number(parent.step ?? 0)}
          </span>
        )}
      </p>
      {run.note && <p class="note">{run.note}</p>}
      {dialog === "edit" && <EditDialog run={run} onClose={close} />}
      {dialog === "stop" && <StopDialog run={run} onClose={close} />}
    </div>
  );
}

function Stats({ run, attempts }: { run: Row; attempts: Attempt[] | undefined }) {
  const keys = keysOf([run]);
  const first = (group: string) => keys.find((key) => splitKey(key)[0] === group);
  const sums = attempts && totals(attempts);
  const captions: Record<string, string> = { best: "Best", training: "Latest", validation: "Latest" };
  const label = ([group, name]: [string, string]) =>
    `${group === "training" ? "Training" : "Validation"} ${name}`;
  return (
    <div class="stats">
      <Stat label="Step" detail={<Progress run={run} />}>
        {number(run.steps_completed ?? 0)}
      </Stat>
      {[first("training"), first("best") ?? first("validation")].map(
        (key) =>
          key && (
            <Stat key={key} label={label(splitKey(key))} detail={captions[splitKey(key)[0]]}>
              {shown(run.values[key])}
            </Stat>
          ),
      )}
      <Stat label="Time" detail={`In ${counted(run.attempts, "attempt")}`}>
        {sums ? duration(sums.running) : "–"}
      </Stat>
      <Stat label="Redone" detail={sums && `${duration(sums.rolledBack)} of work rolled back`}>
        {sums ? counted(sums.redone, "step") : "–"}
      </Stat>
      <Stat
        label="Lost to saves"
        detail={sums && `${percent(Math.min(sums.saving / (sums.running || 1), 1))} of the time`}
      >
        {sums ? duration(sums.saving) : "–"}
      </Stat>
    </div>
  );
}
