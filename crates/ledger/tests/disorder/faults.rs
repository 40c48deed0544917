//! The faults that strike nodes, the network and the server.

use libpower::converge::SyncStage;

use libpower::protocol::sync::Mode;

use crate::admin;
use crate::config::TopologyFile;
use crate::database::Loss;
use crate::machine::{KEPT_VERSIONS, Reboot, Trouble};
use crate::orders::DAY;
use crate::play::Game;
use crate::site::{GPUS, OUTSIDER, RANGE};
use crate::tally::Event;
use crate::trace;

const HOUR_MS: i64 = 3_600_000;

/// Defines the enum together with the list of its variants, so that no fault goes unplayed.
macro_rules! faults {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Fault { $($(#[$doc])* $name,)* }

        pub const FAULTS: &[Fault] = &[$(Fault::$name),*];
    };
}

faults! {
    Partition,
    Nvml,
    /// A node is cut off, a job starts, and the node's highest GPU falls off the bus.
    LostBorrower,
    FullDisk,
    DamagedRecord,
    KillBetweenWrites,
    KillProcesses,
    Reboot,
    /// A node that is cut off reboots, and only Slurm tells.
    SilentReboot,
    OtherWriter,
    KillServer,
    /// A standby takes over, with a clock of its own. The old leader's answers come late.
    Failover,
    ServerPowerCut,
    Backup,
    LostDatabase,
    FailedCommit,
    ClockStep,
    BlindQueue,
    Stall,
    Lull,
}

impl Game {
    pub fn strike(&mut self, fault: Fault, node: usize) {
        let Game {
            dice,
            world,
            slurm,
            stalled,
            ..
        } = self;
        trace!(world, "{fault:?} (n{node})");
        let machine = &mut world.nodes[node].machine;
        match fault {
            Fault::Partition => world.nodes[node].is_cut_off ^= true,
            Fault::Nvml => {
                let lost = Trouble::LostGpu(dice.below(GPUS));
                machine.trouble = dice.pick(&[
                    Trouble::IgnoredWrites,
                    lost,
                    Trouble::NoDriver,
                    Trouble::None,
                ]);
            }
            Fault::LostBorrower => self.lose_a_borrower(node),
            Fault::FullDisk => machine.trouble = dice.pick(&[Trouble::FullDisk, Trouble::None]),
            Fault::DamagedRecord => world.damage_record(node),
            Fault::KillBetweenWrites => machine.fuse.set(Some(dice.below(10))),
            Fault::KillProcesses => {
                world.network.append(stalled);
                world.kill_processes(node);
            }
            Fault::Reboot => self.reboot(node),
            Fault::SilentReboot => self.reboot_in_silence(node),
            Fault::OtherWriter => world.meddle(
                dice.below(OUTSIDER),
                dice.below(GPUS),
                dice.limit().of(RANGE.max),
            ),
            Fault::KillServer => self.stop_server(Loss::Killed),
            Fault::Failover => {
                stalled.extend(world.server.answer_polls_late());
                let step = dice.pick(&[0, 0, 8000, -8000, -3 * HOUR_MS]);
                world.server.clock.boot(world.now, step);
                world.acknowledged.cuts.excuse_skew(step.max(0) as u64);
                world.server.database.term.0 += 1;
                world.tally.note(Event::Failover);
                self.stop_server(Loss::Killed);
            }
            Fault::ServerPowerCut => {
                let step = dice.pick(&[0, 0, 0, 3 * HOUR_MS, -3 * HOUR_MS]);
                world.server.clock.boot(world.now, step);
                self.stop_server(Loss::PowerCut);
            }
            // The server does not go on without its database, so the admin restores one or starts afresh.
            Fault::LostDatabase if dice.one_in(2) => {
                world.tally.note(Event::FreshDatabase);
                self.stop_server(Loss::Everything);
            }
            Fault::Backup | Fault::LostDatabase => {
                let lacking = dice.below(400);
                self.stop_server(Loss::Backup(lacking));
            }
            Fault::FailedCommit => world.server.fails_next_commit = true,
            Fault::ClockStep => self.step_clock(node),
            Fault::BlindQueue => slurm.is_blind ^= true,
            Fault::Stall => stalled.extend(dice.take(&mut world.network)),
            // Daily cuts come again.
            Fault::Lull if dice.one_in(8) => world.pass(DAY.as_millis() as u64 - 10_000),
            Fault::Lull => world.pass(dice.pick(&[3000, 6000, 25_000])),
        }
    }

    fn lose_a_borrower(&mut self, node: usize) {
        let Game {
            dice, world, slurm, ..
        } = self;
        world.nodes[node].is_cut_off = true;
        slurm.start_job(dice, world);
        while slurm.run_a_hook(dice, world) {}
        world.run_smoothly(250);
        let machine = &mut world.nodes[node].machine;
        let highest = (0..GPUS).max_by_key(|slot| machine.limits()[*slot]);
        machine.trouble = Trouble::LostGpu(highest.unwrap());
    }

    fn reboot(&mut self, node: usize) {
        let Game {
            dice, world, slurm, ..
        } = self;
        world.network.append(&mut self.stalled);
        let how = if dice.one_in(2) {
            let writes_lost = dice.below(2 * KEPT_VERSIONS);
            Reboot::PowerCut { writes_lost }
        } else {
            Reboot::Orderly
        };
        world.reboot(node, how);
        slurm.end_jobs_on(node, dice, world);
    }

    fn reboot_in_silence(&mut self, node: usize) {
        self.world.nodes[node].is_cut_off = true;
        self.world.pass(21_000);
        self.reboot(node);
        if self.dice.one_in(2) {
            self.world.wake_agent(node, SyncStage::Down);
        }
        self.slurm.check_now(&mut self.world);
    }

    fn stop_server(&mut self, loss: Loss) {
        let Game { dice, world, .. } = self;
        match dice.below(8) {
            0 | 1 => world.server.topology_file = TopologyFile::slip(dice),
            2 => world.server.topology_file = TopologyFile::sound(dice),
            3 => world.server.config_file.edit(dice),
            _ => {}
        }
        self.slurm.drop_query();
        world.stop_server(loss, dice.pick(&[0, 100, 100, 500, 500, 5000]));
    }

    fn step_clock(&mut self, node: usize) {
        let Game { dice, world, .. } = self;
        // An operation then waits out its deadline across the step.
        let awaits_node = dice.one_in(4);
        if awaits_node {
            world.nodes[node].is_cut_off = true;
            admin::set_mode(world, node, Mode::Enforce);
        }
        // The server reads its clocks between batches, and five times a second.
        if !world.commit() {
            return;
        }
        let step = dice.pick(&[2000, 8000, 30_000, HOUR_MS]) * dice.pick(&[1, -1]);
        trace!(world, "the server's clock steps by {step} ms");
        if world.orders.cuts.has_timed() {
            world.tally.note(Event::ClockStepDuringCut);
        }
        world.server.clock.step(step);
        world.pass(0);
        if awaits_node {
            world.pass(11_000);
        }
    }
}
