import { CircleAlert, type LucideIcon, TriangleAlert } from "lucide-preact";
import type { ComponentChildren } from "preact";

/** The server's messages put commands in backticks. */
export function Message({ text }: { text: string }) {
  return (
    <>{text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? <code key={part}>{part}</code> : part))}</>
  );
}

export function Notice({ children, mild }: { children: ComponentChildren; mild?: boolean }) {
  return (
    <div class={mild ? "notice mild" : "notice"} role="alert">
      {mild ? <TriangleAlert /> : <CircleAlert />}
      <div>{typeof children === "string" ? <Message text={children} /> : children}</div>
    </div>
  );
}

export function Problems({ error, warnings = [] }: { error?: Error | null; warnings?: string[] }) {
  const [first, ...rest] = new Set(warnings);
  return (
    <>
      {error && <Notice>{error.message}</Notice>}
      {first && (
        <Notice mild>
          <Message text={first} />
          <Folded summary={`${rest.length} more`} warnings={rest} />
        </Notice>
      )}
    </>
  );
}

export function Folded({ summary, warnings }: { summary: string; warnings: string[] }) {
  if (!warnings.length) return null;
  return (
    <details class="folded">
      <summary>{summary}</summary>
      {[...new Set(warnings)].map((text) => (
        <p key={text}>
          <Message text={text} />
        </p>
      ))}
    </details>
  );
}

/** What stands in for data that has not arrived. */
export function Waiting({ error }: { error: Error | null }) {
  return error ? (
    <Notice>{error.message}</Notice>
  ) : (
    <div class="waiting" role="status" aria-label="Loading" />
  );
}

export function Empty(props: { icon: LucideIcon; title: string; children?: ComponentChildren }) {
  return (
    <div class="empty">
      <props.icon />
      <h2>{props.title}</h2>
      {props.children}
    </div>
  );
}
