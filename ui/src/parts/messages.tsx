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
  return (
    <>
      {error && <Notice>{error.message}</Notice>}
      {[...new Set(warnings)].slice(0, 5).map((text) => (
        <Notice mild key={text}>
          {text}
        </Notice>
      ))}
    </>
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
