//! Plays Slurm, whose hooks get lost, repeated, late and reordered.

use std::collections::BTreeMap;

use ledger::{Observation, ReconcileSnapshot};
use libpower::job::{Job, JobLocation, Queue};
use libpower::profile::ProfileId;
use libpower::protocol::admission::{Admission, Gpus, JobStart};
use libpower::request::Request;
use libpower::units::{JobId, SlurmIndex};

use crate::dice::Dice;
use crate::site::{GPUS, NODES, PARTITIONS};
use crate::trace;
use crate::world::World;

/// One run of a job.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub job: Job,
    pub request: Request,
    /// By node.
    pub slots: BTreeMap<usize, Vec<usize>>,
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
    /// An answer of squeue that is on its way to the server.
    query: Option<(ReconcileSnapshot, Queue)>,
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

    /// The server asks squeue, or else gets the answer to its last question.
    pub fn query(&mut self, world: &mut World) {
        if let Some((snapshot, queue)) = self.query.take() {
            return world.observe(Observation::Queue(&snapshot, &queue));
        }
        let location = |run: &Allocation| (run.job.id, JobLocation::On(run.nodes()));
        let queue = Queue(self.running.iter().map(location).collect());
        self.query = Some((ReconcileSnapshot::of(&world.server.ledger), queue));
    }

    pub fn drop_query(&mut self) {
        self.query = None;
    }
}

impl Allocation {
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
    let admission = world.server.ledger.admit(start, world.now);
    world.commit();
    admission
}
