import { keepPreviousData, QueryClient, useMutation, useQuery } from "@tanstack/preact-query";
import type { Row, Site, Table } from "./types";

type Scalar = string | number | boolean | null | undefined;
export type Query = Record<string, Scalar | Scalar[]>;

// The storage is on this machine or behind it, so a browser that thinks it is offline should still ask.
export const client = new QueryClient({
  defaultOptions: {
    queries: { retry: false, networkMode: "always", gcTime: 30_000, staleTime: 1000 },
    mutations: { networkMode: "always" },
  },
});

/** Move the token from the address to the browser's storage, which other ports cannot read. */
export function takeToken(): void {
  const address = new URL(location.href);
  const given = address.searchParams.get("token");
  if (given) {
    localStorage.setItem("token", given);
    address.searchParams.delete("token");
    history.replaceState(null, "", address);
  }
}

export function linkWithToken(): string {
  const address = new URL(location.href);
  address.searchParams.set("token", localStorage.getItem("token") ?? "");
  return address.href;
}

export function encode(parameters: Query): string {
  const pairs = Object.entries(parameters).flatMap(([name, given]) =>
    [given].flat().flatMap((value) => (value == null || value === "" ? [] : [[name, String(value)]])),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

export async function request(path: string, parameters: Query, init: RequestInit = {}) {
  const headers = {
    Authorization: `Bearer ${localStorage.getItem("token")}`,
    "Content-Type": "application/json",
  };
  const response = await fetch(`/api/${path}${encode(parameters)}`, { ...init, headers }).catch(() => {
    throw new Error("The server does not answer. Is `det-lite ui` still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export async function get<T>(path: string, parameters: Query, signal?: AbortSignal): Promise<T> {
  return (await request(path, parameters, { signal })).json();
}

export function useSite(): Site | undefined {
  return useQuery({ queryKey: ["site"], queryFn: () => get<Site>("site", {}), staleTime: Infinity }).data;
}

export function useCanWrite(): boolean {
  return useSite()?.read_only === false;
}

export function usePollInterval(): number {
  return 1000 * (useSite()?.poll_seconds ?? 2);
}

/**
 * Ask again only when one of `runs` has changed. With `follow`, poll for as long as one is running, or for
 * as long as that function says so of the answer.
 */
export function useApi<T>(
  path: string,
  parameters: Query,
  runs: Row[],
  follow: boolean | ((data: T) => boolean) = false,
) {
  const interval = usePollInterval();
  const isPolled = (run: Row) => follow === true && run.state === "running";
  // A request that is slower than the heartbeat must not be replaced by the next.
  const revisions = runs.map((run) => (isPolled(run) ? "" : run.revision));
  const goesOn = (data?: T) => (typeof follow === "function" ? data && follow(data) : runs.some(isPolled));
  return useQuery({
    queryKey: [path, parameters, revisions.join()],
    queryFn: ({ signal }) => get<T>(path, parameters, signal),
    placeholderData: keepPreviousData,
    staleTime: runs.some(isPolled) ? 1000 : Infinity,
    refetchInterval: ({ state }) => (state.error || goesOn(state.data) ? interval : false),
  });
}

export function useTable() {
  const interval = usePollInterval();
  return useQuery({
    queryKey: ["runs"],
    queryFn: () => get<Table>("runs", {}),
    refetchInterval: ({ state }) => (state.data?.is_loading && !state.data.error ? 100 : interval),
  });
}

export function useRun(run: string) {
  return useQuery({
    queryKey: ["run", run],
    queryFn: () => get<Row>("run", { run }),
    refetchInterval: usePollInterval(),
  });
}

export function useAction<Body>(path: string) {
  return useMutation({
    mutationFn: (body: Body) => request(path, {}, { method: "POST", body: JSON.stringify(body) }),
    onSettled: () =>
      client.invalidateQueries({ predicate: ({ queryKey }) => ["run", "runs"].includes(`${queryKey[0]}`) }),
  });
}
