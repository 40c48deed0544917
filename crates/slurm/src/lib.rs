//! All that gpupower knows of Slurm.
//!
//! | To | Use |
//! |---|---|
//! | Ask the controller, or change a job or a node | [`commands`] |
//! | Read what Slurm tells a hook | [`environment`] |
//! | Load slurm.conf and gres.conf | [`files`], which parses them with [`conf`] |
//! | Make jobs wait for power | [`licence`] |
//! | Learn which nodes there are | [`known_nodes`] |
//! | Tie Slurm's indices to GPUs | [`node_gres::NodeGres`], which follows slurmd with [`device_order`] |
//! | Learn this machine's node name, or who may speak for the cluster | [`node_name`], [`trust`] |
//! | Parse values and pasted output | [`gres`], [`version`], [`shown_node`], [`paste`] |

#![forbid(unsafe_code)]

mod accounts;
pub mod commands;
pub mod conf;
pub mod detected;
pub mod device_order;
pub mod environment;
mod fields;
pub mod files;
pub mod gres;
pub mod known_nodes;
pub mod licence;
pub mod node_gres;
pub mod node_name;
pub mod paste;
pub mod shown_node;
mod slurmd;
pub mod trust;
pub mod version;
