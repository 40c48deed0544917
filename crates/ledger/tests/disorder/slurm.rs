//! Plays Slurm, whose hooks get lost, repeated, late and reordered.

use std::collections::BTreeMap;

use ledger::{Observation, ReconcileSnapshot};
use libpower::job::{Job, JobLocation, NodePower, Queue};
use libpower::profile::ProfileId;
use libpower::protocol::admission::{Admission, Gpus, JobStart};
use libpower::request::Request;
use libpower::units::{JobId, SlurmIndex, Timestamp};

use crate::dice::Dice;
use crate::liveness::check_charged_for_reboot;
use crate::rules::Moment;
use crate::site::{GPUS, NODES, OUTSIDER, PARTITIONS};
use crate::tally::Event;
use crate::trace;
use crate::world::World;

/// One run of a job.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub job: Job,
    pub request: Request,
    /// By node.
    pub slots: BTreeMap<usize, Vec<usize>>,
    pub is_suspended: bool,
}

/// Slurm's answers to the server's check, on their way.
struct Query {
    snapshot: ReconcileSnapshot,
    /// Absent where squeue may be blind.
    queue: Option<Queue>,
    /// Empty where the server did not ask.
    boots: Vec<Timestamp>,
    made: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Hook {
    PrologSlurmctld,
    Prolog(usize),
    Epilog(usize),
    EpilogSlurmctld,
}

#[derive(Default)]
pub struct Slurm {
    pub running: Vec<Allocation>,
    /// The hooks that are yet to run.
    due: Vec<(Hook, Allocation)>,
    requeued: Option<Job>,
    /// squeue cannot be trusted to see every job.
    pub is_blind: bool,
    query: Option<Query>,
    last_job: u32,
}

impl Slurm {
    pub fn owner(&self, node: usize, slot: usize) -> Option<&Allocation> {
        self.running.iter().find(|run| {
            run.slots
                .get(&node)
                .is_some_and(|slots| slots.contains(&slot))
        })
    }

    pub fn is_shown_suspended(&self, run: &Allocation) -> bool {
        run.is_suspended && !self.is_blind
    }

    /// A job without options, whose hooks are left to the caller.
    pub fn new_job(&mut self, slots: BTreeMap<usize, Vec<usize>>) -> Allocation {
        self.last_job += 1;
        Allocation {
            job: Job {
                id: JobId(self.last_job),
                ..Job::default()
            },
            request: Request::NONE,
            slots,
            is_suspended: false,
        }
    }

    pub fn suspend_or_resume(&mut self, dice: &mut Dice, world: &World) {
        if let Some(mut run) = dice.take(&mut self.running) {
            run.is_suspended ^= true;
            trace!(
                world,
                "job {} is suspended: {}", run.job.id, run.is_suspended
            );
            self.running.push(run);
        }
    }

    pub fn start_job(&mut self, dice: &mut Dice, world: &mut World) {
        self.last_job += 1;
        let job = self.requeued.take().unwrap_or_else(|| Job {
            id: JobId(self.last_job),
            partition: Some(dice.pick(&PARTITIONS).to_owned()),
            ..Job::default()
        });
        let request = Request {
            profiles: dice
                .one_in(3)
                .then_some(ProfileId::LLM_TRAINING)
                .into_iter()
                .collect(),
            cap: dice.one_in(3).then(|| dice.limit()),
            strict: dice.one_in(6),
            ..Request::NONE
        };
        let mut slots = BTreeMap::<usize, Vec<usize>>::new();
        for (node, slot) in
            (0..NODES.len()).flat_map(|node| (0..GPUS).map(move |slot| (node, slot)))
        {
            if self.owner(node, slot).is_none() && dice.one_in(3) {
                slots.entry(node).or_default().push(slot);
            }
        }
        let run = Allocation {
            job,
            request,
            slots,
            is_suspended: false,
        };
        trace!(world, "Slurm starts {run:?}");
        if dice.one_in(4) {
            self.schedule(Hook::PrologSlurmctld, &run, dice);
        } else if admit(&run, world) != Admission::Admitted {
            return;
        }
        for node in run.slots.keys() {
            self.schedule(Hook::Prolog(*node), &run, dice);
        }
        world.computing.push(run.job.clone());
        self.running.push(run);
    }

    pub fn end_job(&mut self, dice: &mut Dice, world: &mut World) {
        if let Some(run) = dice.take(&mut self.running) {
            self.finish(&run, dice, world);
        }
    }

    pub fn end_jobs_on(&mut self, node: usize, dice: &mut Dice, world: &mut World) {
        let ended: Vec<_> = self
            .running
            .extract_if(.., |run| run.slots.contains_key(&node))
            .collect();
        ended.iter().for_each(|run| self.finish(run, dice, world));
    }

    fn finish(&mut self, run: &Allocation, dice: &mut Dice, world: &mut World) {
        trace!(world, "Slurm ends job {}", run.job.id);
        world.computing.retain(|job| *job != run.job);
        // Slurm gives a job's GPUs to the next one only once its prologs are over.
        let is_prolog = |hook: &Hook| matches!(hook, Hook::Prolog(_) | Hook::PrologSlurmctld);
        self.due
            .retain(|(hook, other)| other.job != run.job || !is_prolog(hook));
        self.schedule(Hook::EpilogSlurmctld, run, dice);
        for node in run.slots.keys() {
            self.schedule(Hook::Epilog(*node), run, dice);
        }
        if dice.one_in(5) {
            self.requeued = Some(Job {
                restart_count: run.job.restart_count + 1,
                ..run.job.clone()
            });
        }
    }

    fn schedule(&mut self, hook: Hook, run: &Allocation, dice: &mut Dice) {
        let times = dice.pick(&[0, 1, 1, 1, 1, 1, 1, 2]);
        self.due
            .extend(std::iter::repeat_n((hook, run.clone()), times));
    }

    /// False if none was due.
    pub fn run_a_hook(&mut self, dice: &mut Dice, world: &mut World) -> bool {
        let Some((hook, run)) = dice.take(&mut self.due) else {
            return false;
        };
        trace!(world, "{hook:?} of job {}", run.job.id);
        match hook {
            Hook::PrologSlurmctld => drop(admit(&run, world)),
            Hook::Prolog(node) => world.prolog(node, &run.job, run.request, &run.slots[&node]),
            Hook::Epilog(node) => world.epilog(node, &run.job),
            Hook::EpilogSlurmctld => world.observe(Observation::JobEnded(run.job)),
        }
        true
    }

    /// The server asks Slurm, or else gets the answers to its last questions.
    pub fn query(&mut self, world: &mut World) {
        if world.server.is_down() {
            return;
        }
        if let Some(query) = self.query.take() {
            return query.arrive(world);
        }
        // The server reads only what is stored.
        world.commit();
        let snapshot = ReconcileSnapshot::of(&world.server.ledger);
        let locations = self.running.iter().map(|run| (run.job.id, run.location()));
        let nodes = world.nodes.iter().filter(|_| snapshot.needs_node_power());
        self.query = Some(Query {
            queue: (!self.is_blind).then(|| Queue(locations.collect())),
            boots: nodes.map(|node| node.machine.booted).collect(),
            made: world.judge.moment(),
            snapshot,
        });
    }

    pub fn check_now(&mut self, world: &mut World) {
        self.drop_query();
        self.query(world);
        self.query(world);
    }

    pub fn drop_query(&mut self) {
        self.query = None;
    }
}

impl Query {
    fn arrive(self, world: &mut World) {
        trace!(world, "Slurm shows {:?} and {:?}", self.queue, self.boots);
        let boots = NODES.iter().zip(&self.boots);
        let power = boots.map(|(name, at)| ((*name).to_owned(), NodePower::BootedAt(*at)));
        world.observe(Observation::NodePower(&self.snapshot, &power.collect()));
        world.observe(match &self.queue {
            Some(queue) => Observation::Queue(&self.snapshot, queue),
            None => Observation::NoQueue,
        });
        if !world.commit() {
            return;
        }
        for (node, at) in self.boots.iter().enumerate().take(OUTSIDER) {
            if world
                .liveness
                .shows_reboot(node, *at, &world.server.clock, world.now)
                && check_charged_for_reboot(&world.server.ledger, node, world.wall())
            {
                world.tally.note(Event::SilentReboot);
                (0..GPUS).for_each(|slot| world.judge.note_told(node, slot, self.made));
            }
        }
    }
}

impl Allocation {
    fn location(&self) -> JobLocation {
        if self.is_suspended {
            JobLocation::Suspended(self.nodes())
        } else {
            JobLocation::On(self.nodes())
        }
    }

    fn nodes(&self) -> Vec<String> {
        self.slots
            .keys()
            .map(|node| NODES[*node].to_owned())
            .collect()
    }
}

pub fn admit(run: &Allocation, world: &mut World) -> Admission {
    let indices = |slots: &Vec<usize>| slots.iter().map(|slot| SlurmIndex(*slot as u32)).collect();
    let start = JobStart {
        job: run.job.clone(),
        request: run.request,
        nodes: run.nodes(),
        gpus: Gpus::At(
            run.nodes()
                .into_iter()
                .zip(run.slots.values().map(indices))
                .collect(),
        ),
        ..JobStart::default()
    };
    // A job starts without the server.
    if world.server.is_down() {
        return Admission::Admitted;
    }
    for node in run.slots.keys() {
        world.liveness.note_heard(*node, world.now);
    }
    let wall = world.wall();
    let admission = world.server.ledger.admit(start, wall);
    if world.commit() {
        admission
    } else {
        Admission::Admitted
    }
}
