import { Check, TriangleAlert } from "lucide-preact";
import { runPath } from "../../address";
import { encode } from "../../api";
import { counted, duration, moment, number, percent } from "../../format";
import { Badge, Card } from "../../parts/layout";
import type { Attempt, Row } from "../../types";

export function totals(attempts: Attempt[]) {
  const sum = (part: (attempt: Attempt) => number) => attempts.reduce((all, it) => all + part(it), 0);
  return {
    running: sum((it) => it.seconds),
    rolledBack: sum((it) => it.rolled_back_seconds),
    saving: sum((it) => it.save_seconds ?? 0),
    down: sum((it) => it.down_seconds),
    redone: sum((it) => it.steps_redone),
  };
}

export function Attempts({ run, attempts }: { run: Row; attempts: Attempt[] }) {
  return (
    <>
      <Timeline attempts={attempts} />
      <div class="card scroller">
        <table>
          <thead>
            <tr>
              <th scope="col">Attempt</th>
              <th scope="col">Outcome</th>
              <th scope="col">Started</th>
              {["Took", "Steps", "Redone", "Rolled back", "Saving", "Then down"].map((name) => (
                <th key={name} scope="col" class="number">
                  {name}
                </th>
              ))}
              <th scope="col">Resume check</th>
            </tr>
          </thead>
          <tbody>
            {attempts.map((it) => (
              <tr key={it.number}>
                <th scope="row">
                  <a href={runPath(run.name, "logs") + encode({ attempt: it.number })} title="See its logs">
                    #{it.number}
                  </a>
                </th>
                <td class="wrap">
                  <Badge state={it.state} />
                  <small>
                    {it.reason ?? (it.state === "lost" && "It ended without recording an outcome.")}
                  </small>
                </td>
                <td>
                  {moment(it.started)}
                  {[it.host, it.job].map(
                    (text) =>
                      text && (
                        <small key={text} class="holder" title={text}>
                          {text}
                        </small>
                      ),
                  )}
                </td>
                <td class="number">{duration(it.seconds)}</td>
                <td class="number">
                  {number(it.first_step)} → {number(it.last_step)}
                </td>
                <Cost value={it.steps_redone} format={number} />
                <Cost value={it.rolled_back_seconds} format={duration} />
                <Cost value={it.save_seconds} format={duration} />
                <Cost value={it.down_seconds} format={duration} />
                <td class="wrap">
                  <Verdict attempt={it} />
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </>
  );
}

function Cost({ value, format }: { value: number | null; format: (value: number) => string }) {
  return <td class="number">{value ? format(value) : <span class="faint">–</span>}</td>;
}

function Verdict({ attempt }: { attempt: Attempt }) {
  if (attempt.first_difference) {
    return (
      <span class="bad">
        <TriangleAlert /> {attempt.first_difference}
      </span>
    );
  }
  if (!attempt.steps_matched)
    return <span class="faint">{attempt.number > 1 ? "Nothing to compare" : "–"}</span>;
  return (
    <span class="good">
      <Check /> {counted(attempt.steps_matched, "redone step")} matched
    </span>
  );
}

function Timeline({ attempts }: { attempts: Attempt[] }) {
  const sums = totals(attempts);
  const began = attempts[0]?.started ?? 0;
  const span = Math.max(...attempts.map((it) => it.started + it.seconds)) - began || 1;
  const width = (seconds: number) => `${(100 * seconds) / span}%`;
  const parts = [
    ["kept", "Work that counts", sums.running - sums.rolledBack],
    ["rolled-back", "Rolled back", sums.rolledBack],
    ["down", "Down", sums.down],
  ] as const;
  const legend = (
    <span class="legend">
      {parts.map(([kind, label, seconds]) => (
        <span key={kind}>
          <i class={`span ${kind}`} />
          {label} <b>{duration(seconds)}</b> {percent(seconds / span)}
        </span>
      ))}
    </span>
  );
  return (
    <Card title="Timeline" aside={legend}>
      <div class="timeline">
        {attempts.map((it) => (
          <div key={it.number}>
            <span class="muted">#{it.number}</span>
            <div class="track">
              <span style={{ width: width(it.started - began) }} />
              {(
                [
                  ["kept", it.seconds - it.rolled_back_seconds, "Work that counts"],
                  ["rolled-back", it.rolled_back_seconds, "Rolled back"],
                  ["down", it.down_seconds, "Down"],
                ] as const
              ).map(
                ([kind, seconds, label]) =>
                  seconds > 0 && (
                    <span
                      key={kind}
                      class={`span ${kind}`}
                      style={{ width: width(seconds) }}
                      title={`${label}: ${duration(seconds)}`}
                    />
                  ),
              )}
            </div>
            <Badge state={it.state} />
          </div>
        ))}
        <div>
          <span />
          <div class="ruler">
            {[0, 0.25, 0.5, 0.75, 1].map((share) => (
              <span key={share}>{duration(share * span)}</span>
            ))}
          </div>
        </div>
      </div>
    </Card>
  );
}
