//! How an admin's change went.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::settings::{BudgetView, CutId, CutView};
use crate::units::{GpuIndex, Timestamp, Watts};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct OperationId(pub String);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Status"))]
pub struct OperationStatus {
    pub ok: bool,
    pub diag_msg: String,
    /// It is stored, and some GPU has not taken it as it was given, or not yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
}

impl OperationStatus {
    /// A strict change fails where it is not wholly in effect.
    pub fn partial(diag_msg: impl Into<String>, is_strict: bool) -> OperationStatus {
        OperationStatus {
            ok: !is_strict,
            diag_msg: diag_msg.into(),
            is_partial: !is_strict,
        }
    }
    pub fn ok(diag_msg: impl Into<String>) -> OperationStatus {
        let diag_msg = diag_msg.into();
        OperationStatus {
            ok: true,
            diag_msg,
            is_partial: false,
        }
    }

    pub fn failed(diag_msg: impl Into<String>) -> OperationStatus {
        OperationStatus {
            ok: false,
            diag_msg: diag_msg.into(),
            is_partial: false,
        }
    }
}

/// What a change takes from one group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Loss {
    pub group: String,
    pub gpus: usize,
    pub lost_w: Watts,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Operation {
    pub operation_id: OperationId,
    /// `activate`, `update`, `add` and so on.
    pub operation_type: String,
    pub completed: bool,
    pub dry_run: bool,
    pub status: OperationStatus,
    pub node_statuses: BTreeMap<String, OperationStatus>,
    pub losses: Vec<Loss>,
    /// From `gpu-policy`: the limit that each GPU really got.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<GpuPolicyResult>,
    /// From `domain set`: the new cut.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut_id: Option<CutId>,
    /// When a later cut starts. The losses are those that it would cause if it started now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_ms: Option<Timestamp>,
    /// By how much a new limit is exceeded even with the GPUs as low as they can go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing_w: Option<u64>,
    /// The cuts that the change drops.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cuts: Vec<CutView>,
    /// From `budget set`: what the new budget means.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget: Option<BudgetView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GpuPolicyResult {
    pub resource_name: String,
    pub gpu_id: GpuIndex,
    pub ok: bool,
    pub set_limit: Watts,
    pub diag_msg: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Event {
    /// A later event has a higher id. The database gives it.
    #[serde(default)]
    pub id: u64,
    pub at_ms: Timestamp,
    pub who: String,
    pub what: String,
}
