// Each meter's reading, beside what the model gives.

import { h } from "./dom.js";
import { NONE, watts } from "./format.js";
import { badge, card, prose, table } from "./parts.js";

/** @import { MeterView } from "./types.js" */

/** @param {MeterView} meter */
function reading({ fault, reading_w, is_over_limit }) {
  if (fault !== null) return [badge("bad", "No reading"), h("p.muted", null, prose(fault))];
  return is_over_limit ? badge("bad", watts(reading_w)) : watts(reading_w);
}

/** @param {MeterView[]} meters */
export function metersCard(meters) {
  /** @type {import("./parts.js").Column<MeterView>[]} */
  const columns = [
    ["Domain", (meter) => meter.domain],
    ["Meter", reading, "number"],
    ["Model", (meter) => watts(meter.model_w), "number"],
    ["Taken from GPUs", (it) => (it.unknown_load_w ? watts(it.unknown_load_w) : NONE), "number"],
    ["Implied base load of a node", (meter) => watts(meter.implied_base_load_w), "number"],
  ];
  const rows = table("Meters", columns, meters, ({ domain }) => ({ key: domain }));
  return meters.length > 0 && card("Meters", null, rows);
}
