//! The calls about single GPUs: the inventory, assignments and partitioning.

use libpower::gpu::mig::ChangeId;
use libpower::protocol::gpu_details::GpuDetails;
use libpower::protocol::gpu_filter::GpuFilter;
use libpower::protocol::gpus::GpuPage;
use libpower::protocol::groups::{Assigned, AssignmentRequest};
use libpower::protocol::mig::{MigChangeView, MigPlan, MigRequest};
use libpower::units::GpuIndex;

calls! {
    /// The totals of the GPUs that pass a filter, and a page of them. A limit of 0 gives the totals alone.
    Anyone "/v1/gpus/find" FindGpus { filter: GpuFilter, offset: usize, limit: Option<usize>, #[serde(default)] with_node_names: bool } -> GpuPage;
    /// One GPU with its partitions and workloads.
    Anyone "/v1/gpus/show" ShowGpu { node: String, index: GpuIndex } -> GpuDetails;
    /// Gives a resource group one free GPU or partition of a node.
    Admin "/v1/gpus/assign" AssignGpu { share: AssignmentRequest } -> Assigned;
    /// Takes one GPU or partition back from a resource group.
    Admin "/v1/gpus/unassign" UnassignGpu { share: AssignmentRequest } -> Assigned;
    /// What a partition count would change, and whether it would be refused. It changes nothing.
    Admin "/v1/mig/plan" PlanMig { request: MigRequest } -> MigPlan;
    /// Starts to partition GPUs. The server drains the nodes in Slurm, changes them and resumes them.
    Admin "/v1/mig/set" SetMig { request: MigRequest } -> ChangeId;
    /// That change of the partitions, or the last. Answers once it is completed, or after `wait_ms`.
    Admin "/v1/mig/show" ShowMig { id: Option<ChangeId>, wait_ms: u64 } -> MigChangeView;
}
