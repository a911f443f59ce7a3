import { runPath } from "../../address";
import { keysOf } from "../../columns";
import { counted, exact, number, splitKey } from "../../format";
import { Command } from "../../parts/controls";
import { Card, Facts } from "../../parts/layout";
import type { Details, Provenance, Row } from "../../types";

const pairs = (values: Record<string, unknown>) =>
  Object.entries(values).map(([name, value]): [string, string] => [name, exact(value)]);

export function About({ run, details }: { run: Row; details: Details }) {
  const group = (wanted: string) =>
    keysOf([run])
      .filter((key) => splitKey(key)[0] === wanted)
      .map((key): [string, string] => [splitKey(key)[1], exact(run.values[key])]);
  const optional = Object.entries({ Trainer: group("trainer"), Metadata: pairs(details.metadata) });
  const links = Object.entries(details.links);
  return (
    <div class="pair">
      <div class="stack">
        <Card title="Hparams">
          <Facts rows={group("hparams")} />
        </Card>
        {optional.map(
          ([title, rows]) =>
            rows.length > 0 && (
              <Card key={title} title={title}>
                <Facts rows={rows} />
              </Card>
            ),
        )}
        {details.forks.length > 0 && (
          <Card title="Forks">
            <ul class="padded">
              {details.forks.map((fork) => (
                <li key={fork.run}>
                  <a href={runPath(fork.run)}>{fork.run}</a>{" "}
                  <span class="muted">from step {number(fork.step ?? 0)}</span>
                </li>
              ))}
            </ul>
          </Card>
        )}
        {links.length > 0 && (
          <Card title="Links">
            <Facts rows={links.map(([title, address]) => [title, <Link key={title} address={address} />])} />
          </Card>
        )}
      </div>
      <Card title="Provenance" aside={<small class="muted">of attempt {run.attempts}</small>}>
        {details.provenance && <Command text={details.provenance.command} />}
        <Facts rows={[["URL", details.url], ["Seed", exact(details.seed)], ...origin(details.provenance)]} />
        {details.provenance && (
          <details class="packages">
            <summary>{counted(Object.keys(details.provenance.packages).length, "package")}</summary>
            <Facts rows={pairs(details.provenance.packages)} />
          </details>
        )}
      </Card>
    </div>
  );
}

function Link({ address }: { address: string }) {
  if (!/^https?:\/\//.test(address)) return <>{address}</>;
  return (
    <a href={address} target="_blank" rel="noreferrer">
      {address}
    </a>
  );
}

function origin(provenance: Provenance | null): [string, string | number | null | undefined][] {
  if (!provenance) return [];
  const { git } = provenance;
  return [
    ["Directory", provenance.directory],
    ["Git commit", git?.commit && git.commit + (git.dirty ? ", with uncommitted changes" : "")],
    ["Git branch", git?.branch],
    ["Machine", provenance.host],
    ["System", provenance.system],
    ["Ranks", provenance.ranks],
    ["Python", provenance.python],
    ["determined_lite", provenance.determined_lite],
    ["torch", provenance.packages.torch],
    ...pairs(provenance.job),
  ];
}
