// What the charts are called, and in which order they come.

import { isCounter } from "../columns";
import type { MetricName } from "../types";

const SYSTEM_TITLES = new Map([
  ["gpu_util", "GPU use, %"],
  ["gpu_free_memory", "Free GPU memory, bytes"],
  ["cpu_util_simple", "CPU use, %"],
  ["memory_free", "Free memory, bytes"],
  ["net_throughput_sent", "Network, bytes sent per second"],
  ["net_throughput_recv", "Network, bytes received per second"],
  ["disk_throughput_read", "Disk reads, bytes per second"],
  ["disk_throughput_write", "Disk writes, bytes per second"],
  ["disk_iops", "Disk operations per second"],
  ["disk_util", "Disk space used, %"],
]);

/** The profiler puts the device, if there is one, before the figure's name. */
const figureOf = (name: string) => name.slice(name.lastIndexOf(".") + 1);

export function systemTitle(name: string): [string, string] {
  return [SYSTEM_TITLES.get(figureOf(name)) ?? name, name.slice(0, Math.max(name.lastIndexOf("."), 0))];
}

export function inOrder(metrics: MetricName[]): MetricName[] {
  const place = ({ name, is_system }: MetricName) =>
    is_system ? [...SYSTEM_TITLES.keys()].indexOf(figureOf(name)) : Number(isCounter(name));
  return metrics.toSorted((a, b) => place(a) - place(b));
}
