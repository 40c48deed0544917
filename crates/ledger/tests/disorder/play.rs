//! One seed's game: each step is one event, chosen by the dice.

use libpower::converge::SyncStage;
use libpower::protocol::sync::Mode;
use libpower::units::Watts;

use crate::database::Loss;
use crate::dice::Dice;
use crate::machine::{self, Trouble};
use crate::site::{GPUS, NODES, OUTSIDER, RANGE};
use crate::slurm::Slurm;
use crate::world::{Call, Caller, Message, World};
use crate::{admin, trace};

pub struct Game {
    pub dice: Dice,
    pub world: World,
    pub slurm: Slurm,
    /// Of a thousand steps, how many bring a fault.
    fault_rate: usize,
    /// The faults that this game knows. Games with few kinds reach states that games with all do not.
    faults: Vec<Fault>,
    /// Messages that are held up until their turn comes.
    stalled: Vec<Message>,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Partition,
    Nvml,
    FullDisk,
    DamagedRecord,
    KillBetweenWrites,
    KillProcesses,
    Reboot,
    OtherWriter,
    KillServer,
    ServerPowerCut,
    Backup,
    Stall,
    Lull,
}

const FAULTS: [Fault; 13] = {
    use Fault::*;
    [
        Partition,
        Nvml,
        FullDisk,
        DamagedRecord,
        KillBetweenWrites,
        KillProcesses,
        Reboot,
        OtherWriter,
        KillServer,
        ServerPowerCut,
        Backup,
        Stall,
        Lull,
    ]
};

fn demands(dice: &mut Dice) -> [Option<Watts>; GPUS] {
    [Some(Watts(dice.pick(&[80, 80, 300, 700]))); GPUS]
}

impl Game {
    pub fn new(seed: u64) -> Game {
        let mut dice = Dice(seed);
        let mut faults = FAULTS.to_vec();
        faults.retain(|_| dice.one_in(2));
        faults.push(dice.pick(&FAULTS));
        let mut world = World::new(dice.pick(&["MaxP", "MaxLPS"]));
        world
            .nodes
            .iter_mut()
            .for_each(|node| node.machine.demands = demands(&mut dice));
        Game {
            world,
            slurm: Slurm::default(),
            fault_rate: dice.pick(&[15, 40, 100]),
            faults,
            stalled: Vec::new(),
            dice,
        }
    }

    pub fn step(&mut self) {
        let node = self.dice.below(NODES.len());
        if self.dice.below(1000) < self.fault_rate {
            return self.strike(node);
        }
        let Game {
            dice, world, slurm, ..
        } = self;
        match dice.below(200) {
            0..4 => slurm.start_job(dice, world),
            4..7 => slurm.end_job(dice, world),
            7..37 if slurm.run_a_hook(dice, world) => {}
            37..39 => slurm.query(world),
            39 => admin::change_group(dice, world),
            40 => admin::cut(dice, world),
            41 if dice.one_in(2) => admin::set_mode(
                world,
                node,
                dice.pick(&[Mode::Pause, Mode::Observe, Mode::Restore]),
            ),
            42..45 => admin::set_mode(world, node, Mode::Enforce),
            45..47 => world.nodes[node].machine.demands = demands(dice),
            47..50 => {
                (
                    world.nodes[node].machine.trouble,
                    world.nodes[node].is_cut_off,
                ) = Default::default()
            }
            50..52 => world.network.extend(dice.take(&mut self.stalled)),
            52..72 => world.wake_agent(
                node,
                if dice.one_in(2) {
                    SyncStage::Pending
                } else {
                    SyncStage::Down
                },
            ),
            // Steering lends watts only after some seconds of steady reports.
            72 if dice.one_in(3) => world.run_smoothly(4000),
            73..90 => world.pass(dice.below(400) as u64),
            _ => self.move_a_message(),
        }
        // The server's batches are mostly short.
        if self.dice.one_in(3) {
            self.world.commit();
        }
        let history = self.world.server.ledger.take_history();
        self.world.server.database.store_history(history);
    }

    fn move_a_message(&mut self) {
        let Game { dice, world, .. } = self;
        let Some(message) = dice.take(&mut world.network) else {
            return world.pass(dice.below(200) as u64);
        };
        if dice.one_in(16) {
            return world.network.push(message.lost());
        }
        let echo = |call: &Call, caller| Call {
            caller,
            report: call.report.clone(),
            ..*call
        };
        match &message {
            _ if !dice.one_in(16) => {}
            Message::Report(call) => world
                .network
                .push(Message::Report(echo(call, Caller::Dead))),
            Message::Answer(call, desired, sent) if !matches!(call.caller, Caller::Dead) => {
                world.network.push(Message::Answer(
                    echo(call, Caller::Echo),
                    desired.clone(),
                    *sent,
                ));
            }
            _ => {}
        }
        world.deliver(message);
    }

    fn strike(&mut self, node: usize) {
        let Game {
            dice,
            world,
            slurm,
            stalled,
            ..
        } = self;
        let fault = dice.pick(&self.faults);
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
            Fault::FullDisk => machine.trouble = dice.pick(&[Trouble::FullDisk, Trouble::None]),
            Fault::DamagedRecord => world.damage_record(node),
            Fault::KillBetweenWrites => machine.fuse.set(Some(dice.below(10))),
            Fault::KillProcesses => {
                world.network.append(stalled);
                world.kill_processes(node);
            }
            Fault::Reboot => {
                world.network.append(stalled);
                let how = if dice.one_in(2) {
                    machine::Reboot::PowerCut {
                        writes_lost: dice.below(2 * machine::KEPT_VERSIONS),
                    }
                } else {
                    machine::Reboot::Orderly
                };
                world.reboot(node, how);
                slurm.end_jobs_on(node, dice, world);
            }
            Fault::OtherWriter => world.meddle(
                dice.below(OUTSIDER),
                dice.below(GPUS),
                dice.limit().of(RANGE.max),
            ),
            Fault::KillServer | Fault::ServerPowerCut | Fault::Backup => {
                slurm.drop_query();
                world.restart_server(match fault {
                    Fault::KillServer => Loss::Killed,
                    Fault::ServerPowerCut => Loss::PowerCut,
                    _ => Loss::Backup(dice.below(400)),
                });
                world.now.0 += 100 + dice.below(2000) as u64;
            }
            Fault::Stall => stalled.extend(dice.take(&mut world.network)),
            Fault::Lull => world.pass(dice.pick(&[3000, 6000, 25_000])),
        }
    }

    /// Mends every fault, and runs until all deadlines have passed and the server has checked with Slurm.
    pub fn calm_down(&mut self) {
        let Game {
            dice, world, slurm, ..
        } = self;
        trace!(world, "all faults are mended");
        world.mend();
        world.network.append(&mut self.stalled);
        while slurm.run_a_hook(dice, world) {}
        world.run_smoothly(1000);
        (0..NODES.len()).for_each(|node| admin::set_mode(world, node, Mode::Enforce));
        slurm.drop_query();
        for _ in 0..2 {
            slurm.query(world);
            slurm.query(world);
            world.pass(3000);
            world.run_smoothly(500);
        }
    }
}
