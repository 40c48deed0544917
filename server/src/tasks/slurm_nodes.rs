//! Notices nodes that are added to Slurm, which the topology may lack.

use ledger::views;

use crate::{Server, topology};

pub async fn run(server: &'static Server) {
    let engine = &server.engine;
    loop {
        let has_topology = engine.peek(views::has_topology);
        if has_topology.await.unwrap_or(false) {
            // The engine logs a failure, and the next round tries again.
            let learned = topology::learn_slurm_nodes(engine, server.config);
            learned.await.ok();
        }
        tokio::time::sleep(server.config.server.reconcile_interval.0).await;
    }
}
