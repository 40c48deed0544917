//! A simulated `libnvidia-ml.so`, with state shared between processes.
//!
//! A process is on the node that `SLURMD_NODENAME` names. Everything else is found beside the
//! library's own file: `events.log`, and the state in `nodes/NAME/`.

mod abi;
mod changes;
mod client;
mod control;
mod events;
mod exports;
mod fault;
mod gpu;
mod mig;
mod model;
mod node;
mod page;

// NVIDIA's library loads no libgcc_s into a hook, so neither does this one.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
