import { keepPreviousData, useQuery } from "@tanstack/preact-query";
import { ArrowDownToLine, ScrollText } from "lucide-preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { numberIn, runPath, useSettings } from "../../address";
import { client, encode, get, type Query, usePollInterval } from "../../api";
import { counted, moment, number } from "../../format";
import { SearchBox, Select, Toggle } from "../../parts/controls";
import { Empty, Notice, Problems, Waiting } from "../../parts/messages";
import type { Attempt, Matches, Output, Row } from "../../types";

// While following, older lines are dropped once this many bytes are shown.
const MOST_FOLLOWED = 2 << 20;
const EARLIER_BYTES = 256 << 10;
// A supervisor stores the last output shortly after its attempt has ended.
const LATE_SECONDS = 60;

/** The end of the output, which grows as the attempt prints more. */
function useOutput(source: Query, attempt: Attempt, isFollowing: boolean) {
  const queryKey = ["output", source];
  const interval = usePollInterval();
  const mayGrow = () =>
    attempt.state === "running" || Date.now() / 1000 < attempt.started + attempt.seconds + LATE_SECONDS;
  const query = useQuery({
    queryKey,
    queryFn: async () => {
      const known = client.getQueryData<Output>(queryKey);
      if (!known || (isFollowing && known.end - known.start > MOST_FOLLOWED))
        return get<Output>("output", source);
      const next = await get<Output>("output", { ...source, start: known.end });
      return { ...next, start: known.start, lines: known.lines.concat(next.lines) };
    },
    refetchInterval: ({ state }) => (!state.data?.is_finished && mayGrow() ? interval / 2 : false),
    structuralSharing: false,
  });
  const showEarlier = async () => {
    const end = query.data?.start ?? 0;
    const earlier = await get<Output>("output", { ...source, start: Math.max(end - EARLIER_BYTES, 0), end });
    await client.cancelQueries({ queryKey });
    client.setQueryData<Output>(queryKey, (known) =>
      known?.start === end
        ? { ...known, start: earlier.start, lines: earlier.lines.concat(known.lines) }
        : known,
    );
  };
  return { data: query.data, error: query.error, showEarlier };
}

export function Logs({ run, attempts }: { run: Row; attempts: Attempt[] }) {
  const [settings, change] = useSettings();
  const [isFollowing, follow] = useState(true);
  const attempt = attempts[(numberIn(settings, "attempt") ?? 0) - 1] ?? (attempts.at(-1) as Attempt);
  const source = { run: run.name, attempt: attempt.number, node: numberIn(settings, "node") ?? 0 };
  const text = settings.get("q") ?? "";
  const { data, error, showEarlier } = useOutput(source, attempt, isFollowing);
  const box = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    if (isFollowing && data && !text) box.current?.scrollTo(0, box.current.scrollHeight);
  }, [isFollowing, data, text]);
  const earlier =
    attempt.state !== "failed" &&
    attempts.findLast((it) => it.number < attempt.number && it.state === "failed");
  const isAtEnd = (it: HTMLElement) => it.scrollHeight - it.scrollTop - it.clientHeight < 24;
  return (
    <>
      <Trouble attempt={attempt} lines={data?.lines ?? []} />
      {earlier && (
        <Notice mild>
          Attempt {earlier.number} failed: {earlier.reason} ·{" "}
          <a href={runPath(run.name, "logs") + encode({ attempt: earlier.number })}>See its logs</a>
        </Notice>
      )}
      <div class="toolbar">
        <SearchBox label="Search the output" value={text} onChange={(q) => change({ q })} />
        <Select
          label="Attempt"
          value={attempt.number}
          options={attempts.map((it) => [
            it.number,
            `Attempt ${it.number}: ${it.state}${it.hangs.length ? ", hung" : ""}`,
          ])}
          onChange={(chosen) => change({ attempt: Number(chosen) < attempts.length ? chosen : null })}
        />
        {data && data.nodes.length > 1 && (
          <Select
            label="Machine"
            value={source.node}
            options={data.nodes.map((node) => [node, `Machine ${node}`])}
            onChange={(node) => change({ node })}
          />
        )}
        <span class="spacer" />
        <Toggle on={isFollowing} onChange={follow}>
          <ArrowDownToLine />
          Follow
        </Toggle>
      </div>
      {data && <Problems error={error} warnings={data.warnings} />}
      {!data ? (
        <Waiting error={error} />
      ) : !data.nodes.length ? (
        <Empty icon={ScrollText} title="No output is stored">
          <p>
            Start the script as <code>det-lite run -- python train.py</code> to keep what it prints.
          </p>
        </Empty>
      ) : text ? (
        <Found source={source} text={text} end={data.end} />
      ) : (
        <div
          class="output"
          role="log"
          // biome-ignore lint/a11y/noNoninteractiveTabindex: The keyboard scrolls it.
          tabIndex={0}
          ref={box}
          onScroll={(event) => follow(isAtEnd(event.currentTarget))}
        >
          {data.start > 0 && (
            <button type="button" class="small" onClick={showEarlier}>
              Show earlier output
            </button>
          )}
          <pre>{[...data.lines, data.unfinished_line].join("\n")}</pre>
        </div>
      )}
    </>
  );
}

/** The server searches the whole output, and not only the part that is shown. */
function Found({ source, text, end }: { source: Query; text: string; end: number }) {
  const { data, error } = useQuery({
    queryKey: ["matches", source, text, end],
    queryFn: ({ signal }) => get<Matches>("matches", { ...source, text }, signal),
    placeholderData: keepPreviousData,
  });
  if (!data) return <Waiting error={error} />;
  const pattern = new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return (
    <div class="output" role="log">
      <p class="muted">
        {counted(data.total, "matching line")}
        {data.total > data.lines.length && `, of which these are the last ${number(data.lines.length)}`}
      </p>
      {data.lines.map(([place, line]) => (
        <pre key={place} class="match">
          <span class="faint">{place}</span>
          <span>
            {line.split(pattern).map((part, index) => (index % 2 ? <mark key={part}>{part}</mark> : part))}
          </span>
        </pre>
      ))}
    </div>
  );
}

/** The last traceback, up to the line that names the error. A launcher's own comes after the script's. */
function tracebackIn(lines: string[], reason: string | null): string | undefined {
  const found = lines.flatMap((line, start) => {
    const indent = line.indexOf("Traceback (most recent call last)");
    if (indent < 0) return [];
    const rest = lines.slice(start, start + 200).filter((it) => it.startsWith(line.slice(0, indent)));
    const end = rest.findIndex((it, index) => index > 0 && /\S/.test(it.charAt(indent)));
    return [rest.slice(0, end < 0 ? undefined : end + 1).map((it) => it.slice(indent))];
  });
  const error = reason?.split(":")[0] ?? "";
  return (found.findLast((it) => it.at(-1)?.includes(error)) ?? found.at(-1))?.join("\n");
}

function Trouble({ attempt, lines }: { attempt: Attempt; lines: string[] }) {
  const hang = attempt.hangs.at(-1);
  const hasFailed = attempt.state === "failed";
  if (!hang && !hasFailed) return null;
  const traceback = hasFailed && tracebackIn(lines, attempt.reason);
  const isOver = hang?.recovered && !hasFailed;
  return (
    <section class={isOver ? "trouble mild" : "trouble"} aria-label="Trouble">
      <h3>
        Attempt {attempt.number} {hasFailed ? `failed: ${attempt.reason}` : `hung: ${hang?.summary}`}
      </h3>
      {traceback && <pre>{traceback}</pre>}
      {hang && (
        <p class="muted">
          The stacks are from {moment(hang.time)}. {hang.recovered && "The job then went on by itself."}
        </p>
      )}
      {hang?.stacks.map(({ ranks, is_behind, text }, index) => (
        <details key={ranks.join()} open={index === 0 && !hang.recovered}>
          <summary>
            {ranks.length > 1 ? "Ranks" : "Rank"} {ranks.join(", ")}{" "}
            {is_behind && <span class="tag bad">behind</span>}
          </summary>
          <pre>{text}</pre>
        </details>
      ))}
    </section>
  );
}
