//! How the server stops and starts, and what admins may expect to find afterwards.

use ledger::{Ledger, Observation, Reload};
use libpower::units::Timestamp;

use crate::config::TopologyFile;
use crate::database::Loss;
use crate::orders::Orders;
use crate::server::TIMING;
use crate::tally::Event;
use crate::trace;
use crate::world::World;

impl World {
    pub fn stop_server(&mut self, loss: Loss, milliseconds: u64) {
        self.lose(loss);
        self.server.down_until = Some(Timestamp(self.now.0 + milliseconds));
    }

    /// Only the loss of the database takes back what was acknowledged.
    fn lose(&mut self, loss: Loss) {
        trace!(self, "the server loses its memory: {loss:?}");
        self.network.extend(self.server.fail_calls());
        let server = &mut self.server;
        server.database.lose(loss);
        match loss {
            Loss::Killed | Loss::PowerCut => {}
            Loss::Backup(_) | Loss::Everything => {
                self.judge.note_lost_database();
                let fresh = Orders::new(server.config_file);
                self.acknowledged = server.database.orders().unwrap_or(fresh);
                self.acknowledged.cuts.excuse_steps(&server.clock);
            }
        }
        self.orders = self.acknowledged.clone();
        if !matches!(loss, Loss::Killed) {
            self.judge.note_amnesia();
        }
        if self.orders.groups.has_open_undo() {
            self.tally.note(Event::RestartWithOpenUndo);
        }
    }

    fn load(&mut self) {
        let server = &mut self.server;
        let (time, policy) = (server.clock.read(self.now), self.orders.config.policy());
        server.ledger = Ledger::new(server.database.load(), policy, TIMING, time.wall);
        server.ledger.follow_clock(&time);
        server.has_commands = true;
        self.orders.cuts.follow(&server.clock, self.now);
        self.liveness.note_restart(&server.ledger, self.now);
    }

    /// The caller's tick ends its first batch.
    pub fn start_server(&mut self) {
        let server = &mut self.server;
        trace!(self, "the server starts with {:?}", server.topology_file);
        (server.down_until, server.next_fit) = (None, self.now);
        // A server that cannot store its topology does not start.
        server.fails_next_commit = false;
        self.orders.config = server.config_file;
        // Whoever starts afresh sees to the topology.
        if server.database.orders().is_none() {
            server.topology_file = TopologyFile::Sound(self.orders.rated);
            server.database.note_orders(&self.orders);
        }
        self.load();
        self.load_topology(self.server.topology_file, Reload::Unattended);
    }

    /// After a batch that could not be stored.
    pub fn go_back(&mut self) {
        self.tally.note(Event::FailedCommit);
        self.lose(Loss::Killed);
        self.load();
        self.observe(Observation::StoreError(Some("the disk is full".to_owned())));
    }
}
