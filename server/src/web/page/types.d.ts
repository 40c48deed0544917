// What the page uses of the API in crates/api/src/calls, and what its pages share. Only the type checker reads this.

import type { View } from "./dom.js";
import type { Live } from "./live.js";

export interface Context {
  viewer: Viewer;
  /** The viewer is an admin, and their login may change things. */
  mayAdminister: boolean;
  /** What follows the page's name in the address: a job's id. */
  subject: string;
  query: URLSearchParams;
  redraw(): void;
  /** Asks for everything that the page watches again. */
  refresh(): void;
  watch<Value>(load: () => Promise<Value>, pauseMs?: number): Live<Value>;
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
  "domains/reset": [{ domain: string; cut: number; dry_run: boolean }, Operation];
  "domains/set": [{ cut: Cut; dry_run: boolean }, Operation];
  "gpus/assign": [{ share: Share }, { operation: Operation }];
  "gpus/find": [
    { filter: GpuFilter; offset: number; limit: number; with_node_names?: boolean },
    GpuPage,
  ];
  "gpus/show": [{ node: string; index: number }, GpuDetails];
  "gpus/unassign": Calls["gpus/assign"];
  "groups/list": [{ only_active: boolean }, GroupView[]];
  "jobs/set": [{ job: string; change: SettingsChange | null }, Operation];
  "jobs/show": [{ job: string; run_id: number | null }, RunReport | null];
  "jobs/list": [{ filter: RunFilter; limit: number }, RunReport[]];
  "maintenance/end": [{ nodes: string[] }, Operation];
  "maintenance/start": [{ nodes: string[]; length_ms: number | null; dry_run: boolean }, Operation];
  "mig/plan": [{ request: MigRequest }, MigPlan];
  "mig/set": [{ request: MigRequest }, number];
  "mig/show": [{ id: number | null; wait_ms: number }, MigChangeView];
  nodes: [{ nodes: string[] }, NodeView[]];
  "nodes/set": [{ nodes: string[]; change: SettingsChange | null }, Operation];
  "operations/show": [{ id: string; wait_ms: number }, Operation];
  "pools/change": [{ change: { bind: Binding } }, Operation];
  "pools/list": [{ only: string | null }, PoolView[]];
  report: [
    { by: string; window: { from: number; until: number }; with_waste: boolean },
    UsageReport,
  ];
  status: [Nothing, StatusView];
  steering: [{ on: boolean }, Operation];
  "web/accounts": [Nothing, string[]];
  "web/domains": [Nothing, Branch[]];
  "web/gres": [{ again: boolean }, GresCheck];
  "web/job-draw": [{ job_id: number; since_ms: number }, DrawPoint[]];
  "web/jobs": [{ text: string; state: string | null; offset: number; limit: number }, JobPage];
  "web/power": [{ domain: string | null; span_s: number }, PowerHistory];
  "web/preview": [{ planned: Planned }, Preview];
  "web/settings": [{ subject: Subject }, PresentSetting[]];
  "web/viewer": [Nothing, Viewer];
}

export interface Viewer {
  user: string;
  is_admin: boolean;
  may_change: boolean;
  profiles: { id: number; name: string }[];
}
export interface Status {
  ok: boolean;
  diag_msg: string;
  is_partial?: boolean;
}
export interface Operation {
  operation_id: string;
  completed: boolean;
  status: Status;
  node_statuses: Record<string, Status>;
  losses: Loss[];
  from_ms?: number;
}

export interface Loss {
  group: string;
  gpus: number;
  lost_w: number;
}

export interface Setting {
  profiles: number[];
  cap: string | null;
}

export interface PresentSetting {
  of: string;
  setting: Setting;
  default_profiles: number[];
  can_be_dropped: boolean;
}

export interface SettingsChange {
  profiles: { set: number[] } | "keep";
  cap: { set: string } | "clear" | "keep";
}

export type Subject = { job: string } | { nodes: string[] };

export type Planned =
  { set: { subject: Subject; change: SettingsChange | null } } | { assign: Share } | "steering_off";

export interface Preview {
  losses: Loss[];
  doubts: string[];
}

export interface Cut {
  domain: string;
  limit: string;
  from_ms: number;
  until_ms: number | null;
  length_ms?: number | null;
  every?: { days: string[]; at: string; length_ms: number; time_zone: string | null };
}

export interface CutView extends Cut {
  id: number;
  limit_w: number;
  in_force: boolean;
  is_lowest: boolean;
}

export interface RunFilter {
  since_ms: number;
  until_ms: number;
  only_idle: boolean;
  order: string;
}

export interface UsageRow {
  name: string | null;
  jobs: number;
  gpu_hours: number;
  energy_kwh: number | null;
  energy_complete: boolean;
  mean_power_w: number | null;
  cost: number | null;
  co2_kg: number | null;
  bill_complete: boolean;
  wasted_gpu_hours?: number;
}

export interface UsageReport {
  since_ms: number;
  until_ms: number;
  rows: UsageRow[];
  total: UsageRow;
  idle: UsageRow | null;
  currency: string | null;
  bill_includes: string | null;
  notices: string[];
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
  since_ms: number;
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
  cuts: CutView[];
  meters: MeterView[];
  maintenance: MaintenanceView[];
  throttled: GroupTrouble[];
  starved: GroupTrouble[];
  silent: { nodes: string; message: string }[];
  faults: { nodes: string; message: string }[];
  warnings: { nodes: string; message: string }[];
}
export interface PowerHistory {
  from_ms: number;
  until_ms: number;
  points: PowerPoint[];
  latest: PowerPoint | null;
}
export interface PowerPoint {
  from_ms: number;
  until_ms: number;
  limit_w: number | null;
  charge_w: number | null;
  draw_w: number | null;
  peak_draw_w: number | null;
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
  kind: string;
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
  default_w: number | null;
  site_limit_w: number | null;
  module_limit_w: number | null;
  node_setting: string | null;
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
  minor: number | null;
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
  partition_index?: number | undefined;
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
  who: string;
  started_ms: number;
  next_steps: string[];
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
  run_id: number;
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
  requested_bundle: string | null;
  requested_slowdown: string | null;
  strict: boolean;
  is_stale: boolean;
  slowed: { is_now: boolean } | null;
  saving: {
    ceiling_mhz: number | null;
    estimated_saving_pct: number;
    estimated_slowdown_pct: number;
  } | null;
  cost: number | null;
  currency: string | null;
  idle_gpus: number;
  wasted_gpu_hours: number;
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
  enforced_profiles: string[];
  step: number | null;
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
  aux_default_of: string[];
}
