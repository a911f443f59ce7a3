import { Package, Pin, Save } from "lucide-preact";
import { useState } from "preact/hooks";
import { useAction, useApi, useCanWrite } from "../../api";
import { ago, counted, exact, moment, number, shown, size } from "../../format";
import { Copy } from "../../parts/controls";
import { Card } from "../../parts/layout";
import { Empty, Problems, Waiting } from "../../parts/messages";
import type { Checkpoint, Row, Stored } from "../../types";

const PAGE = 100;

export function Checkpoints({ run }: { run: Row }) {
  const [limit, setLimit] = useState(PAGE);
  const canWrite = useCanWrite();
  const pin = useAction<{ run: string; checkpoint: string; pinned: boolean }>("pin");
  const { data: stored, error } = useApi<Stored>("checkpoints", { run: run.name }, [run]);
  if (!stored) return <Waiting error={error} />;
  const data = stored.items;
  if (!data.length) {
    return (
      <Empty icon={Save} title="No checkpoints">
        <p>
          What <code>ctx.checkpoint.save()</code> commits appears here, until retention deletes it.
        </p>
      </Empty>
    );
  }
  const names = [...new Set(data.flatMap((it) => Object.keys(it.scores)))];
  const bestOf = (name: string) => {
    const scores = data.filter((it) => !it.set_aside).map((it) => it.scores[name]);
    const pick = run.larger_is_better.includes(name) ? Math.max : Math.min;
    return `best.${name}` in run.values ? pick(...scores.filter((it) => typeof it === "number")) : undefined;
  };
  const best = names.map(bestOf);
  return (
    <>
      <Problems error={pin.error ?? error} />
      <Card
        title={counted(data.length, "checkpoint")}
        aside={<span class="muted">{size(stored.size)} in all</span>}
      >
        <div class="scroller">
          <table>
            <thead>
              <tr>
                <th scope="col" class="number">
                  Step
                </th>
                <th scope="col">Id</th>
                {[...names, "Size", "Saved"].map((name) => (
                  <th key={name} scope="col" class="number">
                    {name}
                  </th>
                ))}
                <th scope="col" class="number">
                  Copy a command
                </th>
              </tr>
            </thead>
            <tbody>
              {data
                .toReversed()
                .slice(0, limit)
                .map((it) => (
                  <tr key={it.uuid} class={it.set_aside ? "muted" : undefined}>
                    <th scope="row" class="number narrow">
                      {it.step === null ? "–" : number(it.step)}
                    </th>
                    <td>
                      <div class="labels">
                        <code title={it.uuid}>{it.uuid.slice(0, 8)}</code>
                        {canWrite && (
                          <button
                            type="button"
                            class="icon pin"
                            aria-label={`Pin step ${it.step}`}
                            title={
                              it.is_pinned_by_hand
                                ? "Remove the pin made by hand"
                                : "Pin, so that retention keeps it"
                            }
                            aria-pressed={it.is_pinned_by_hand}
                            onClick={() =>
                              pin.mutate({
                                run: run.name,
                                checkpoint: it.uuid,
                                pinned: !it.is_pinned_by_hand,
                              })
                            }
                          >
                            <Pin />
                          </button>
                        )}
                        <Labels checkpoint={it} />
                      </div>
                    </td>
                    {names.map((name, index) => (
                      <td key={name} class="number" title={exact(it.scores[name])}>
                        <span
                          class={
                            !(name in it.scores)
                              ? "faint"
                              : it.scores[name] === best[index]
                                ? "best"
                                : undefined
                          }
                        >
                          {shown(it.scores[name] ?? "–")}
                        </span>
                      </td>
                    ))}
                    <td class="number">{size(it.size)}</td>
                    <td class="number muted" title={moment(it.time)}>
                      {ago(it.time)}, by #{it.attempt}
                    </td>
                    <td class="number narrow">
                      <div class="actions">
                        {Object.entries(it.commands).map(([name, text]) => (
                          <Copy
                            key={name}
                            text={text}
                            caption={name}
                            label={`Copy the command to ${name} step ${it.step}`}
                          />
                        ))}
                      </div>
                    </td>
                  </tr>
                ))}
            </tbody>
          </table>
        </div>
        {data.length > limit && (
          <p class="padded">
            <button type="button" class="link" onClick={() => setLimit(limit + 5 * PAGE)}>
              Show older ones
            </button>
          </p>
        )}
      </Card>
    </>
  );
}

function Labels({ checkpoint }: { checkpoint: Checkpoint }) {
  return (
    <>
      {checkpoint.is_resume_point && <span class="tag accent">resume point</span>}
      {checkpoint.set_aside && <span class="tag">set aside</span>}
      {checkpoint.fault && <span class="tag bad">{checkpoint.fault}</span>}
      {checkpoint.model_versions.map((version) => (
        <span
          key={version}
          class="tag accent"
          title={`It is kept for as long as it is registered as ${version}.`}
        >
          <Package /> {version}
        </span>
      ))}
      {checkpoint.pins.map((reason) => (
        <span key={reason} class="tag" title={reason}>
          {reason.startsWith("by hand") ? `pinned ${reason}` : `pinned: ${reason}`}
        </span>
      ))}
    </>
  );
}
