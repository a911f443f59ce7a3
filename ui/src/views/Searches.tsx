import { FlaskConical } from "lucide-preact";
import { searchPath, useTitle } from "../address";
import { useTable } from "../api";
import { sorted } from "../columns";
import { ago, counted } from "../format";
import { Command } from "../parts/controls";
import { Empty, Waiting } from "../parts/messages";
import { type Row, STATES } from "../types";
import { StorageProblems } from "./Runs";

export function Searches() {
  useTitle("Searches");
  const { data, error } = useTable();
  if (!data) return <Waiting error={error} />;
  const trials = sorted(data.runs, "-updated").filter((run) => run.experiment !== null);
  return (
    <>
      <div class="heading">
        <h1>Searches</h1>
      </div>
      <StorageProblems table={data} error={error} />
      {!trials.length && !data.is_loading && !data.error && (
        <Empty icon={FlaskConical} title="No searches here yet">
          <p>An experiment file with a searcher starts one:</p>
          <Command text="det-lite run experiment.yaml --workers 2" />
        </Empty>
      )}
      <div class="tiles">
        {[...Map.groupBy(trials, (run) => run.experiment as string)].map(([name, runs]) => (
          <a class="card search" key={name} href={searchPath(name)}>
            <h3>{name}</h3>
            <p class="muted">
              {counted(runs.length, "trial")} · updated {ago(runs[0]?.updated ?? 0)}
            </p>
            <States runs={runs} />
          </a>
        ))}
      </div>
    </>
  );
}

function States({ runs }: { runs: Row[] }) {
  const counts = STATES.map((state) => [state, runs.filter((run) => run.state === state).length] as const);
  const present = counts.filter(([, count]) => count);
  return (
    <>
      <div class="shares">
        {present.map(([state, count]) => (
          <span key={state} class={state} style={{ flexGrow: count }} />
        ))}
      </div>
      <p class="muted">{present.map(([state, count]) => `${count} ${state.replace("-", " ")}`).join(", ")}</p>
    </>
  );
}
