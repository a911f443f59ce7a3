// All that describes a view lives in its address, so that it can be reloaded and shared.

import { useEffect } from "preact/hooks";
import { useLocation } from "preact-iso/router";
import { encode, type Query } from "./api";

export const runPath = (run: string, tab?: string) =>
  `/runs/${encodeURIComponent(run)}${tab ? `/${tab}` : ""}`;
export const searchPath = (name: string) => `/search${encode({ name })}`;
export const comparePath = (runs: string[]) => `/compare${encode({ run: runs })}`;

export function useSettings(): [URLSearchParams, (changes: Query) => void] {
  const { url, route } = useLocation();
  const change = (changes: Query) => {
    const now = new URLSearchParams(location.search);
    const kept = Object.fromEntries([...now.keys()].map((name) => [name, now.getAll(name)]));
    route(location.pathname + encode({ ...kept, ...changes }), true);
  };
  const given = [...new URL(url, location.origin).searchParams].filter(([, value]) => value);
  return [new URLSearchParams(given), change];
}

export function numberIn(settings: URLSearchParams, name: string): number | undefined {
  const value = Number.parseFloat(settings.get(name) ?? "");
  return Number.isFinite(value) ? value : undefined;
}

export function toggled<T>(items: T[], item: T): T[] {
  return items.includes(item) ? items.filter((other) => other !== item) : [...items, item];
}

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${title} · det-lite`;
  }, [title]);
}
