// What the page uses of the API in crates/api/src/calls, and what its pages share. Only the type checker reads this.

import type { View } from "./dom.js";
import type { Live } from "./live.js";

export interface Context {
  viewer: Viewer;
  /** What follows the page's name in the address: a job's id. */
  subject: string;
  query: URLSearchParams;
  redraw(): void;
  /** Asks for everything that the page watches again. */
  refresh(): void;
  watch<Value>(load: () => Promise<Value>): Live<Value>;
  /** Keeps the page's choices in its address. */
  remember(values: Record<string, string>): void;
}

export interface Page {
  view(): View;
  escape?(): void;
}

type Nothing = Record<string, never>;

/** By path under /v1: the request and the reply. */
export interface Calls {
  "gpus/assign": [{ share: Share }, { operation: Operation }];
  "gpus/find": [
    { filter: GpuFilter; offset: number; limit: number; with_node_names?: boolean },
    GpuPage,
  ];
  "gpus/show": [{ node: string; index: number }, GpuDetails];
  "gpus/unassign": Calls["gpus/assign"];
  "groups/list": [{ only_active: boolean }, GroupView[]];
  "jobs/set": [{ job: string; change: SettingsChange | null }, Operation];
  "jobs/show": [{ job: string }, RunReport | null];
  "mig/plan": [{ request: MigRequest }, MigPlan];
  "mig/set": [{ request: MigRequest }, number];
  "mig/show": [{ id: number; wait_ms: number }, MigChangeView];
  nodes: [{ nodes: string[] }, NodeView[]];
  "nodes/set": [{ nodes: string[]; change: SettingsChange | null }, Operation];
  "operations/show": [{ id: string; wait_ms: number }, Operation];
  "pools/change": [{ change: { bind: Binding } }, Operation];
  "pools/list": [{ only: string | null }, PoolView[]];
  status: [Nothing, StatusView];
  steering: [{ on: boolean }, Operation];
  "web/accounts": [Nothing, string[]];
  "web/domains": [Nothing, Branch[]];
  "web/gres": [{ again: boolean }, GresCheck];
  "web/job-draw": [{ job_id: number; since_ms: number }, DrawPoint[]];
  "web/jobs": [{ text: string; state: string | null; offset: number; limit: number }, JobPage];
  "web/power": [{ domain: string | null; span_s: number }, PowerHistory];
  "web/viewer": [Nothing, Viewer];
}

export interface Viewer {
  user: string;
  is_admin: boolean;
  profiles: { id: number; name: string }[];
}
export interface Status {
  ok: boolean;
  diag_msg: string;
}
export interface Operation {
  operation_id: string;
  completed: boolean;
  status: Status;
  node_statuses: Record<string, Status>;
  losses: { group: string; gpus: number; lost_w: number }[];
}
export interface SettingsChange {
  profiles: { set: number[] };
  cap: { set: string } | "clear";
}

export interface DomainView {
  name: string;
  limit_w: number | null;
  rated_w: number | null;
  charge_w: number;
  draw_w: number | null;
  headroom_w: number | null;
}
export interface Branch {
  domain: DomainView;
  children: number[];
  nodes: string;
  is_charted: boolean;
}
export interface GroupTrouble {
  group: string;
  gpus: number;
  granted_w: number;
  target_w: number;
  reason: string;
}
export interface MeterView {
  domain: string;
  fault: string | null;
  reading_w: number | null;
  model_w: number | null;
  implied_base_load_w: number | null;
  unknown_load_w: number;
  is_over_limit: boolean;
}
export interface MaintenanceView {
  nodes: string;
  stage: "handed_over" | "making_room" | "suspended";
  message: string;
  who: string;
  until_ms: number | null;
}
export interface StatusView {
  healthy: boolean;
  mode: string;
  node_modes: Record<string, string>;
  steering: {
    state: "on" | "off" | "off_in_config";
    gpus: number;
    lowered_gpus: number;
    lent_w: number;
  };
  nodes: number;
  groups: number;
  domains: DomainView[];
  over_limit: DomainView[];
  cuts: {
    domain: string;
    limit: string;
    from_ms: number;
    until_ms: number | null;
    every?: { days: string[] };
  }[];
  meters: MeterView[];
  maintenance: MaintenanceView[];
  throttled: GroupTrouble[];
  starved: GroupTrouble[];
  silent: { nodes: string; message: string }[];
  faults: { nodes: string; message: string }[];
}
export interface PowerHistory {
  from_ms: number;
  until_ms: number;
  points: PowerPoint[];
}
export interface PowerPoint {
  from_ms: number;
  until_ms: number;
  limit_w: number | null;
  charge_w: number | null;
  draw_w: number | null;
  assigned: number | null;
  utilization: number | null;
}
export interface GresCheck {
  checked_ms: number;
  findings: GresFinding[];
  notes: string[];
}
export interface GresFinding {
  severity: string;
  nodes: string;
  file: string | null;
  line: number | null;
  text: string | null;
  message: string;
  fix: string;
}

export interface GpuFilter {
  search?: string;
  models?: string[];
  states?: string[];
}
export interface Tally {
  total: number;
  assigned: number;
  unassigned: number;
}
export interface Summary {
  gpus: Tally;
  partitions: Tally;
  assignments: { whole_gpu: number; partition: number; shared_gpu: number };
  partitioned_gpus: number;
  models: Record<string, number>;
}
export interface GpuPage {
  summary: Summary;
  gpus: GpuView[];
  notices: string[];
  nodes: number;
  node_names: string[];
}
export interface GpuView {
  node: string;
  index: number;
  uuid: string;
  model: string;
  limit_w: number | null;
  min_w: number | null;
  max_w: number | null;
  draw_w: number | null;
  enforced_profiles: string[];
  group: string | null;
  jobs: number[];
  reason: string | null;
  fault: string | null;
  state: "assigned" | "unassigned" | "down" | "faulty";
  assignment: "none" | "whole" | "partitions" | "shared";
  utilization_pct: number | null;
  partitions: PartitionView[];
}
export interface PartitionView {
  index: number;
  uuid: string;
  profile: string;
  memory_mib: number | null;
  encoders: number | null;
  decoders: number | null;
  assigned: boolean;
  group: string | null;
  jobs: number[];
}
export interface GpuDetails {
  gpu: GpuView;
  manufacturer: string;
  pci_bus_id: string | null;
  driver: string;
  memory_mib: number | null;
  mig_mode: string | null;
  node_setting: string | null;
  workloads: Workload[];
  notices: string[];
}
export interface Workload {
  job_id: number | null;
  group: string | null;
  user: string | null;
  name: string | null;
  state: string;
}
export interface NodeView {
  inventory: { gpus: { profiles: { id: number }[] }[] } | null;
}
export interface GroupView {
  group_name: string;
  activation_status: string;
  job_id: number | null;
}
export interface Share {
  group: string;
  node: string;
  gpu: number;
  partition?: boolean;
  partition_index?: number;
}

export interface MigRequest {
  count: number;
  nodes: string[] | null;
  keep_drained: boolean;
}
export interface MigPlan {
  nodes: { node: string; gpus: number; from: string; to: string; obstacle: string | null }[];
  refusal: string | null;
}
export interface MigChangeView {
  completed: boolean;
  status: Status;
  slurm_trouble: string | null;
  nodes: { node: string; result: string; message: string }[];
  lines: { slurm_conf: string[]; gres_conf: string[]; replaces: string[]; notes: string[] };
}

export interface JobPage {
  jobs: JobRow[];
  has_more: boolean;
  searched_runs: number;
}
export interface JobRow {
  job: RunReport;
  gpus: number;
}
export interface RunReport {
  job_id: number;
  alias: string | null;
  name: string | null;
  restart_count: number;
  user: string;
  account: string | null;
  partition: string | null;
  nodes: string;
  state: "running" | "ended" | "refused";
  refusal: string | null;
  started_ms: number;
  ended_ms: number | null;
  requested_profiles: string[];
  requested_cap: string | null;
  strict: boolean;
  changed_to: string | null;
  dps: { group: string; result: string; reason: string | null } | null;
  pool: string | null;
  bundle: string;
  priority: number;
  starved: boolean;
  energy_j: number | null;
  energy_at_least_j: number;
  notices: string[];
  gpus: GpuReport[];
}
export interface GpuReport {
  node: string;
  index: number;
  model: string;
  enforced_profiles: string[];
  target_w: number | null;
  limit_w: number | null;
  energy_j: number | null;
  shared: boolean;
  mean_power_w: number | null;
  throttled_s: number | null;
  timeline: Period[];
}
export interface Period {
  from_ms: number;
  duration_s: number;
  limit_w: number | null;
  reason: string;
  energy_j: number | null;
}
export interface DrawPoint {
  from_ms: number;
  until_ms: number;
  draw_w: number;
}

export interface Binding {
  pool: string;
  change: string;
  accounts: string[];
  confirmed: boolean;
}
export interface PoolView {
  name: string;
  is_cluster_default: boolean;
  budget_w: number | null;
  limit_w: number;
  running_jobs: number;
  nodes: string | null;
  priority: number | null;
  default_bundle: string | null;
  default_profiles: string[];
  allowed_profiles: string[] | null;
  min_cap: string | null;
  max_cap: string | null;
  accounts: string[];
  compute_default_of: string[];
}
