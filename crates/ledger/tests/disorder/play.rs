//! One seed's game: each step is one event, chosen by the dice.

use std::time::Duration;

use ledger::{Reload, views};
use libpower::converge::SyncStage;
use libpower::protocol::sync::Mode;
use libpower::units::Watts;

use crate::config::{BUNDLES, TopologyFile};
use crate::dice::Dice;
use crate::faults::{FAULTS, Fault};
use crate::network::{Call, Caller, Message};
use crate::orders::shown_limits;
use crate::server::TIMING;
use crate::site::{GPUS, NODES, OUTSIDER};
use crate::slurm::Slurm;
use crate::world::World;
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
    pub stalled: Vec<Message>,
}

fn demands(dice: &mut Dice) -> [Option<Watts>; GPUS] {
    [Some(Watts(dice.pick(&[80, 80, 300, 700]))); GPUS]
}

impl Game {
    pub fn new(seed: u64) -> Game {
        let mut dice = Dice(seed);
        let mut faults = FAULTS.to_vec();
        faults.retain(|_| dice.below(5) < 2);
        faults.push(dice.pick(FAULTS));
        let mut world = World::new(dice.pick(&BUNDLES));
        world.server.fit_pause = Duration::from_millis(dice.pick(&[0, 0, 200, 600]));
        for (at, node) in world.nodes.iter_mut().enumerate() {
            node.machine.demands = demands(&mut dice);
            node.machine.is_diskless = at != OUTSIDER && dice.one_in(4);
            node.has_agent = !dice.one_in(8);
        }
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
            let fault = self.dice.pick(&self.faults);
            return self.strike(fault, node);
        }
        let Game {
            dice, world, slurm, ..
        } = self;
        match dice.below(200) {
            0..4 => slurm.start_job(dice, world),
            4..7 => slurm.end_job(dice, world),
            7..37 if slurm.run_a_hook(dice, world) => {}
            37..39 => slurm.query(world),
            39 | 90 => admin::change_group(dice, world),
            40 | 91 => admin::cut_or_reset(dice, world),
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
            92 => slurm.suspend_or_resume(dice, world),
            93 => self.change_a_setting(node),
            94 if node != OUTSIDER => admin::start_maintenance(dice, world, node),
            95 => admin::end_maintenance(world, node),
            96..102 => world.burn_in(node),
            _ => self.move_a_message(),
        }
        // The server's batches are mostly short.
        if self.dice.one_in(3) {
            self.world.commit();
        }
        if !self.world.server.is_down() {
            let history = self.world.server.ledger.take_history();
            self.world.server.database.store_history(history);
        }
    }

    fn change_a_setting(&mut self, node: usize) {
        let Game { dice, world, .. } = self;
        match dice.below(5) {
            0 => admin::reload_config(dice, world),
            1 | 2 => admin::reload_topology(dice, world),
            // A node's cap may lift a site limit, which the checks of rule 3 do not allow for.
            3 if node != OUTSIDER && !self.faults.contains(&Fault::OtherWriter) => {
                let cap = dice.one_in(2).then(|| dice.limit());
                admin::cap_node(world, node, cap);
            }
            _ => {
                // After a requeue, the server may still take the job's id for the earlier run.
                let mut first_runs = self.slurm.running.clone();
                first_runs.retain(|run| run.job.restart_count == 0);
                if let Some(run) = dice.take(&mut first_runs) {
                    admin::cap_job(world, &run.job, dice.limit());
                }
            }
        }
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

    /// Mends every fault, and runs until all deadlines have passed and the server has checked with Slurm.
    pub fn calm_down(&mut self) {
        let Game {
            dice, world, slurm, ..
        } = self;
        trace!(world, "all faults are mended");
        world.mend();
        world.network.append(&mut self.stalled);
        admin::set_steering(world, false);
        world.server.topology_file = TopologyFile::Sound(world.orders.rated);
        world.load_topology(world.server.topology_file, Reload::Asked);
        while slurm.run_a_hook(dice, world) {}
        world.run_smoothly(1000);
        for node in 0..NODES.len() {
            admin::set_mode(world, node, Mode::Enforce);
            admin::end_maintenance(world, node);
        }
        let was_blind = std::mem::take(&mut slurm.is_blind);
        for _ in 0..2 {
            slurm.check_now(world);
            world.pass(3000);
            world.run_smoothly(500);
        }
        // A blind answer must release nothing, and must leave no job at its floor as suspended.
        slurm.is_blind = was_blind;
        slurm.check_now(world);
        // A cut may begin or end meanwhile, a strict change be undone, or idle GPUs be evened out.
        for _ in 0..100 {
            let state = |world: &World| {
                let limits = shown_limits(&world.server.ledger, world.wall());
                let ledger = &world.server.ledger;
                let generations = NODES.map(|name| views::desired_state(ledger, name).generation);
                (limits, generations)
            };
            // The lowering for a cut begins before the cut does.
            let cuts = views::cuts(&world.server.ledger, None, world.wall()).unwrap();
            let horizon = world.wall() + TIMING.cut_lead() + Duration::from_secs(4);
            if cuts
                .iter()
                .any(|it| !it.in_force && it.cut.from_ms < horizon)
            {
                world.pass(3000);
                world.run_smoothly(250);
                continue;
            }
            let before = state(world);
            let mut is_calm = true;
            for _ in 0..1 + world.server.fit_pause.as_millis() / 50 {
                world.run_smoothly(250);
                is_calm &= state(world) == before;
            }
            if is_calm {
                return;
            }
        }
        panic!("the cluster never comes to rest");
    }
}
