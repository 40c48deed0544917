// The pane with all that is known of one GPU.

import { assignGpu, unassignGpu } from "./assign.js";
import { h } from "./dom.js";
import { NONE, number, watts } from "./format.js";
import { partitionGpus } from "./mig.js";
import { badge, button, empty, facts, icon, jobLink, notice, profileTags, prose } from "./parts.js";
import { setNodeProfiles } from "./profiles.js";

/** @import { Live } from "./live.js" */
/** @import { Context, GpuDetails, GpuView, PartitionView, Workload } from "./types.js" */

const ASSIGNMENTS = {
  none: "Unassigned",
  whole: "The whole GPU",
  partitions: "By partition",
  shared: "Shared through shards or MPS",
};

/** @param {GpuView} gpu */
export function stateBadge({ state }) {
  const tones = /** @type {const} */ ({
    assigned: "info",
    unassigned: "plain",
    down: "warn",
    faulty: "bad",
  });
  return badge(tones[state], state);
}

const isWorking = (/** @type {GpuView} */ { state }) => state !== "down" && state !== "faulty";

/** @param {number | null} mib */
function memory(mib) {
  return mib === null ? NONE : `${number(Math.round(mib / 102.4) / 10)} GiB`;
}

/**
 * @param {Context} context
 * @param {GpuView} gpu
 * @param {Workload} workload
 */
function workloadLine(context, gpu, { job_id, group, user, name, state }) {
  const isWhole =
    job_id === null &&
    !gpu.partitions.some((it) => it.group === group && gpu.assignment !== "whole");
  const share = { group: group ?? "", node: gpu.node, gpu: gpu.index };
  return h(
    "li",
    null,
    h(
      "div",
      null,
      job_id === null ? ["Group ", h("b", null, group)] : ["Job ", user ? jobLink(job_id) : job_id],
      " ",
      badge("plain", state.toLowerCase()),
      user && h("p.muted", null, h("bdi", null, user), name && [", ", h("bdi", null, name)]),
    ),
    isWhole && context.mayAdminister && button("Unassign…", () => unassignGpu(context, share)),
  );
}

/**
 * @param {Context} context
 * @param {GpuView} gpu
 * @param {PartitionView} partition
 */
function partitionLine(context, gpu, partition) {
  const { index, profile, uuid, memory_mib, encoders, decoders, assigned, group, jobs } = partition;
  const share = { node: gpu.node, gpu: gpu.index, partition_index: index };
  const holders = [group, ...jobs.map((job) => `job ${job}`)].filter(Boolean).join(", ");
  const action = assigned
    ? group !== null &&
      gpu.assignment !== "whole" &&
      button("Unassign…", () => unassignGpu(context, { group, ...share }), {
        "aria-label": `Unassign partition ${index}`,
      })
    : isWorking(gpu) &&
      button("Assign…", () => assignGpu(context, share), {
        "aria-label": `Assign partition ${index}`,
      });
  return h(
    "li",
    null,
    h(
      "div",
      null,
      h("b", null, `${index}: ${profile} `),
      assigned ? badge("info", holders) : badge("plain", "unassigned"),
      h(
        "p.muted",
        null,
        `${memory(memory_mib)}, encoders: ${encoders ?? NONE}, decoders: ${decoders ?? NONE}`,
      ),
      h("code.muted", null, uuid),
    ),
    context.mayAdminister && action,
  );
}

/**
 * @param {Context} context
 * @param {GpuDetails} details
 */
function body(context, details) {
  const { gpu, workloads, notices } = details;
  const { node, partitions } = gpu;
  const free = partitions.find((it) => !it.assigned);
  const share = { node, gpu: gpu.index, partition_index: free?.index };
  const isFree = partitions.length ? free !== undefined : gpu.assignment === "none";
  const actions = [
    isFree && isWorking(gpu) && button("Assign…", () => assignGpu(context, share)),
    button("Set profiles and cap…", () => setNodeProfiles(context, [node])),
    button("Partition…", () => partitionGpus(context, [node])),
  ];
  return [
    h(
      "div.notices",
      null,
      gpu.fault !== null && notice("bad", prose(gpu.fault)),
      notices.map((text) => notice("warn", prose(text))),
    ),
    context.mayAdminister && h("div.tools", null, actions),
    facts([
      ["Name", gpu.model],
      ["Manufacturer", details.manufacturer],
      ["UUID", h("code", null, gpu.uuid)],
      ["PCI location", details.pci_bus_id ?? NONE],
      ["Device file", details.minor === null ? NONE : `/dev/nvidia${details.minor}`],
      ["Driver", details.driver],
      ["Memory", memory(details.memory_mib)],
      ["MIG", details.mig_mode ?? NONE],
      ["Assignment", ASSIGNMENTS[gpu.assignment]],
      ["Utilization", gpu.utilization_pct === null ? NONE : `${gpu.utilization_pct}%`],
      ["Draw", watts(gpu.draw_w)],
      ["Limit", [watts(gpu.limit_w), gpu.reason && h("p.muted", null, gpu.reason)]],
      [
        "Range",
        gpu.max_w === null ? "cannot be set" : `${watts(gpu.min_w)} to ${watts(gpu.max_w)}`,
      ],
      ["Default limit", watts(gpu.default_w)],
      ["Site's limit", watts(gpu.site_limit_w)],
      gpu.module_limit_w !== null && ["Module's limit", watts(gpu.module_limit_w)],
      ["Profiles", profileTags(gpu.enforced_profiles)],
      ["Node's setting", details.node_setting ?? NONE],
    ]),
    h("h3", null, "Workloads"),
    workloads.length
      ? h(
          "ul.rows",
          null,
          workloads.map((it) => workloadLine(context, gpu, it)),
        )
      : h("p.muted", null, "None."),
    partitions.length > 0 && [
      h("h3", null, "Partitions"),
      h(
        "ul.rows",
        null,
        partitions.map((it) => partitionLine(context, gpu, it)),
      ),
    ],
  ];
}

/**
 * @param {Context} context
 * @param {string} name
 * @param {Live<GpuDetails | undefined>} details
 * @param {() => void} close
 */
export function detailsPane(context, name, { value, error }, close) {
  const closer = h(
    "button.quiet",
    { type: "button", "aria-label": "Close the details", onclick: close },
    icon("close"),
  );
  return h(
    "aside.card.pane",
    { tabindex: -1, "aria-label": `GPU ${name}` },
    h("header", null, h("h2", null, `GPU ${name} `, value && stateBadge(value.gpu)), closer),
    value ? body(context, value) : !error && empty("Loading…"),
  );
}
