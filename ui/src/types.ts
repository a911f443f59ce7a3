// What the server sends. `_internal/ui/api.py` has the other side.

/** NaN, the infinities and integers that JavaScript would round arrive as text. */
export type Value = string | number | boolean | null;

export const STATES = [
  "running",
  "completed",
  "stopped-early",
  "preempted",
  "cancelled",
  "rewound",
  "failed",
  "lost",
] as const;
export type State = (typeof STATES)[number];

export interface Site {
  storage: string;
  read_only: boolean;
  version: string;
  poll_seconds: number;
}

export interface Row {
  name: string;
  display_name: string | null;
  state: State;
  steps_completed: number | null;
  progress: number | null;
  status: string | null;
  experiment: string | null;
  trial: number | null;
  attempts: number;
  checkpoints: number;
  started: number;
  updated: number;
  tags: string[];
  note: string | null;
  /** By keys such as "hparams.lr", "best.loss" and "training.loss". */
  values: Record<string, Value>;
  larger_is_better: string[];
  /** It changes whenever the run does. */
  revision: string;
  warnings: string[];
}

export interface Table {
  runs: Row[];
  unreadable: Record<string, string>;
  is_loading: boolean;
  error: string | null;
}

export interface Checkpoint {
  uuid: string;
  step: number | null;
  attempt: number;
  time: number;
  size: number;
  scores: Record<string, Value>;
  /** The reasons, other than being a version of a model. */
  pins: string[];
  model_versions: string[];
  is_pinned_by_hand: boolean;
  is_resume_point: boolean;
  set_aside: boolean;
  fault: string | null;
  commands: Record<string, string>;
}

export interface Stored {
  items: Checkpoint[];
  /** A file that several checkpoints share counts once. */
  size: number;
}

export interface Mark {
  kind: "checkpoint" | "restart" | "rewind" | "fork" | "rung";
  step: number;
  /** In seconds since the run began. */
  time: number;
  label: string;
}

export interface Provenance {
  command: string;
  directory: string;
  python: string;
  determined_lite: string;
  host: string;
  system: string;
  ranks?: number;
  packages: Record<string, string>;
  job: Record<string, string>;
  git: { commit: string | null; branch: string | null; dirty: boolean | null } | null;
}

export interface Details {
  url: string;
  stop_requested: boolean;
  is_loading: boolean;
  marks: Mark[];
  parent: { run: string; step: number | null; is_here: boolean } | null;
  forks: { run: string; step: number | null }[];
  metadata: Record<string, unknown>;
  links: Record<string, string>;
  seed: Value;
  provenance: Provenance | null;
  warnings: string[];
}

export interface Hang {
  time: number;
  summary: string;
  recovered: boolean;
  stacks: { ranks: number[]; is_behind: boolean; text: string }[];
}

export interface Attempt {
  number: number;
  state: State;
  reason: string | null;
  host: string;
  job: string | null;
  started: number;
  seconds: number;
  first_step: number;
  last_step: number;
  steps_redone: number;
  save_seconds: number | null;
  rolled_back_seconds: number;
  down_seconds: number;
  steps_matched: number;
  first_difference: string | null;
  hangs: Hang[];
}

export interface MetricName {
  group: string;
  name: string;
  is_system: boolean;
}

export interface Points {
  x: number[];
  /** Null stands for NaN or an infinity. */
  y: (number | null)[];
  /** If points were left out, the mean of those around each one. */
  mean: (number | null)[] | null;
}

export interface Curve {
  run: string;
  group: string;
  points: Points;
  last: Value;
  total: number;
  rolled_back: Points[];
}

/** A reply about several runs names those that could not be read. */
export interface Listing<T> {
  items: T[];
  warnings: string[];
}

export interface Output {
  lines: string[];
  unfinished_line: string;
  start: number;
  end: number;
  is_finished: boolean;
  nodes: number[];
  warnings: string[];
}

export interface Matches {
  lines: [number, string][];
  total: number;
}

export interface MediaItem {
  name: string;
  step: number;
  kind: "image" | "text" | "table" | "histogram";
  file: string;
}

type Changes = Record<string, [unknown, unknown]> | null;

export interface Diff {
  settings: Changes;
  code: Changes;
  environment: Changes;
  files: Record<string, string> | null;
}

export interface Search {
  state: "running" | "completed" | "failed" | "unfinished";
  searcher: string;
  metric: string;
  smaller_is_better: boolean;
  planned: number;
  skipped: number;
  time_metric: string | null;
  rungs: number[];
  /** The type of each searched hparam, such as "log". */
  searched: Record<string, string>;
  best: string | null;
  faults: string[];
}
