//! What a domain's meter reads, beside what gpupower expects.

use serde::{Deserialize, Serialize};

use crate::units::{Timestamp, Watts};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MeterView {
    pub domain: String,
    /// Why the latest reading cannot be used. The next three figures are absent then.
    pub fault: Option<String>,
    pub reading_w: Option<Watts>,
    /// The base loads and the GPUs' draw at that time. A GPU that is not measured counts at its charge.
    pub model_w: Option<Watts>,
    /// Each node's base load, if all else that the meter sees were spread evenly. It needs every GPU's draw.
    pub implied_base_load_w: Option<Watts>,
    /// When the last reading that could be used was taken.
    pub read_ms: Option<Timestamp>,
    /// The load that the model does not know, which the GPUs make room for.
    pub unknown_load_w: Watts,
    pub is_over_limit: bool,
}
