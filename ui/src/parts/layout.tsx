import type { ComponentChildren } from "preact";
import type { Row, State } from "../types";

export function Card(props: {
  title: ComponentChildren;
  aside?: ComponentChildren;
  children: ComponentChildren;
}) {
  return (
    <section class="card">
      <header>
        <h3>{props.title}</h3>
        {props.aside}
      </header>
      {props.children}
    </section>
  );
}

/** Rows without a value are left out. */
export function Facts({ rows }: { rows: [string, ComponentChildren][] }) {
  const known = rows.filter(([, value]) => value != null && value !== false);
  if (!known.length) return <p class="muted padded">None.</p>;
  return (
    <dl class="facts">
      {known.map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

export function Stat(props: { label: string; children: ComponentChildren; detail?: ComponentChildren }) {
  return (
    <div class="stat">
      <span>{props.label}</span>
      <strong>{props.children}</strong>
      <small>{props.detail}</small>
    </div>
  );
}

export function Badge({ state }: { state: State | "unfinished" }) {
  return <span class={`badge ${state}`}>{state.replace("-", " ")}</span>;
}

export function Progress({ run }: { run: Row }) {
  if (typeof run.progress !== "number") return null;
  return (
    <span class={`progress ${run.state}`}>
      <progress value={run.progress} aria-label="Progress" />
      {Math.floor(run.progress * 100 + 1e-9)}%
    </span>
  );
}

export function Swatch({ color }: { color: string }) {
  return <span class="swatch" style={{ background: color }} />;
}
