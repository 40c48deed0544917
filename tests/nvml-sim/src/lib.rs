//! A simulated `libnvidia-ml.so`, with state shared between processes.
//!
//! A process is on the node that `SLURMD_NODENAME` names. Everything else is found beside the
//! library's own file: `events.log`, and the state in `nodes/NAME/`.

mod abi;
mod client;
mod control;
mod cost;
mod events;
mod exports;
mod fault;
mod gpu;
mod hidden;
mod mig;
mod model;
mod module;
mod node;
mod page;
mod sensor;
mod session;
mod work;
