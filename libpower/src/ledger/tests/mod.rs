//! Rule 1 under seeded disorder. `LEDGER_SEEDS=100..200 cargo test -p libpower disorder` tries other seeds.

mod disk;
mod node;
mod steering;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;

use node::{GPUS, RANGE};
use world::{DOMAINS, NODES, PARTITIONS, RATED_W, World, above};

use crate::hold::EndedBy;
use crate::job::{Job, Queue, Whereabouts};
use crate::ledger::{
    Admission, Cut, Entity, GpuPolicy, Gpus, GroupChange, GroupSpec, JobStart, Terms,
};
use crate::request::Request;
use crate::sync::Mode;
use crate::units::{Amount, JobId, Priority, SlurmIndex, Timestamp, Watts};

const SEEDS: Range<u64> = 0..20;
const STEPS: usize = 600;
const GROUPS: [&str; 2] = ["red", "blue"];

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, sides: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % sides as u64) as usize
    }

    fn one_in(&mut self, sides: usize) -> bool {
        self.below(sides) == 0
    }

    fn limit(&mut self) -> Amount {
        Amount::Watts(Watts(200 + self.below(501) as u32))
    }
}

/// Plays Slurm, the admins and the network's faults.
struct Disorder {
    dice: Dice,
    world: World,
    running: BTreeMap<JobId, Job>,
    owners: [[Option<JobId>; GPUS]; NODES.len()],
    last_job: u32,
}

impl Disorder {
    fn new(seed: u64, default_bundle: &str) -> Disorder {
        Disorder {
            dice: Dice(seed),
            world: World::new(default_bundle),
            running: BTreeMap::new(),
            owners: Default::default(),
            last_job: 0,
        }
    }

    fn step(&mut self) {
        let node = self.dice.below(NODES.len());
        match self.dice.below(100) {
            0..6 => self.start_job(),
            6..10 => self.end_job(),
            10..12 => self.change_group(node),
            12 => self.cut(),
            13 => self.world.restart(),
            14 => self.reconcile(),
            15 => self.world.nodes[node].stuck = self.dice.one_in(3),
            16 => self.world.nodes[node].cut_off = self.dice.one_in(3),
            17 => self.set_mode(node, Mode::Pause),
            18..20 => self.set_mode(node, Mode::Enforce),
            20..28 => self.world.work_alone(node),
            28 => self.world.pass(self.dice.below(8000) as u64),
            29..45 => self.world.pass(self.dice.below(300) as u64),
            _ => (0..2).for_each(|_| self.move_a_message()),
        }
        self.world.store_journal();
    }

    fn move_a_message(&mut self) {
        if !self.world.network.is_empty() {
            let chosen = self.dice.below(self.world.network.len());
            let message = self.world.network.swap_remove(chosen);
            if !self.dice.one_in(8) {
                self.world.deliver(message);
            }
        }
    }

    fn start_job(&mut self) {
        self.last_job += 1;
        let job = Job {
            id: JobId(self.last_job),
            partition: Some(PARTITIONS[self.dice.below(PARTITIONS.len())].to_owned()),
            ..Job::default()
        };
        let request = Request {
            cap: self.dice.one_in(3).then(|| self.dice.limit()),
            strict: self.dice.one_in(6),
            ..Request::default()
        };
        let mut gpus = BTreeMap::<usize, Vec<SlurmIndex>>::new();
        for (node, owners) in self.owners.iter().enumerate() {
            for slot in (0..GPUS).filter(|slot| owners[*slot].is_none() && self.dice.one_in(3)) {
                gpus.entry(node).or_default().push(SlurmIndex(slot as u32));
            }
        }
        let start = JobStart {
            job: job.clone(),
            request,
            nodes: gpus.keys().map(|node| NODES[*node].to_owned()).collect(),
            gpus: Gpus::At(
                gpus.iter()
                    .map(|(node, its)| (NODES[*node].to_owned(), its.clone()))
                    .collect(),
            ),
            ..JobStart::default()
        };
        let is_hook_lost = self.dice.one_in(6);
        if !is_hook_lost {
            let admission = self.world.ledger.admit(start, self.world.now);
            self.world.commit();
            if admission != Admission::Admitted {
                return;
            }
        }
        for (node, indices) in gpus {
            for index in &indices {
                self.owners[node][index.0 as usize] = Some(job.id);
            }
            let now = self.world.now;
            self.world.nodes[node].prolog(&job, request, &indices, now);
            self.world.send_report(node);
        }
        self.running.insert(job.id, job);
    }

    fn end_job(&mut self) {
        let chosen = self.dice.below(self.running.len().max(1));
        let Some(job) = self.running.values().nth(chosen).cloned() else {
            return;
        };
        self.running.remove(&job.id);
        let now = self.world.now;
        if !self.dice.one_in(6) {
            self.world.ledger.end_job(&job, now);
        }
        for node in 0..NODES.len() {
            let owners = self.owners[node].iter_mut();
            let freed = owners.filter_map(|owner| owner.take_if(|id| *id == job.id));
            if freed.count() > 0 && !self.dice.one_in(6) {
                let record = &mut self.world.nodes[node].record;
                record.end_holds(EndedBy::Epilog, now, |hold| hold.job.id == job.id);
                self.world.work_alone(node);
            }
        }
    }

    fn reconcile(&mut self) {
        let whereabouts = |id: &JobId| {
            let nodes = NODES.iter().zip(&self.owners);
            let its = nodes.filter(|(_, owners)| owners.contains(&Some(*id)));
            (
                *id,
                Whereabouts::On(its.map(|(name, _)| (*name).to_owned()).collect()),
            )
        };
        let queue = Queue(self.running.keys().map(whereabouts).collect());
        let suspects = self.world.ledger.suspects();
        self.world
            .ledger
            .reconcile(&suspects, &queue, self.world.now);
    }

    /// Many of these are refused, as they should be.
    fn change_group(&mut self, node: usize) {
        let (dice, admin) = (&mut self.dice, self.world.admin());
        let entities = Entity::parse_list(NODES[node]).unwrap();
        let spec = GroupSpec {
            priority: Priority(dice.below(3) as u32),
            shared_gpu: dice.one_in(2),
            dpm_enable: !dice.one_in(5),
            ..GroupSpec::default()
        };
        let changes = match dice.below(6) {
            0 => vec![GroupChange::Delete],
            1 => vec![GroupChange::Remove(entities)],
            2 | 3 => {
                let policy = GpuPolicy {
                    node: NODES[node].to_owned(),
                    limits: (0..GPUS).map(|_| dice.limit()).collect(),
                };
                return drop(self.world.ledger.set_gpu_policy(&[policy], false, admin));
            }
            _ => vec![
                GroupChange::Create(spec),
                GroupChange::Add(entities),
                GroupChange::Activate,
            ],
        };
        let name = GROUPS[dice.below(GROUPS.len())];
        for change in changes {
            let mut terms = Terms::default();
            (terms.strict, terms.dry_run) = (dice.one_in(4), dice.one_in(8));
            terms.allow_reprovision = !dice.one_in(4);
            self.world
                .ledger
                .change_group(name, change, terms, admin)
                .ok();
        }
    }

    fn set_mode(&mut self, node: usize, mode: Mode) {
        let (nodes, admin) = ([NODES[node].to_owned()], self.world.admin());
        self.world
            .ledger
            .set_mode(mode, Some(&nodes), admin)
            .unwrap();
    }

    fn cut(&mut self) {
        let domain = self.dice.below(DOMAINS.len());
        let percent = [100, 100, 85, 70, 55][self.dice.below(5)];
        let cut = Cut {
            domain: DOMAINS[domain].to_owned(),
            limit: Amount::percent(percent),
            from_ms: Timestamp(0),
            until_ms: None,
        };
        let admin = self.world.admin();
        self.world.ledger.cut_domain(cut, false, admin).unwrap();
        let mut limits = *self.world.limits.last().unwrap();
        limits[domain] = RATED_W[domain] * f64::from(percent) / 100.0;
        self.world.limits.push(limits);
    }

    fn calm_down(&mut self) {
        (0..NODES.len()).for_each(|node| self.set_mode(node, Mode::Enforce));
        self.world.calm_down();
        self.reconcile();
        self.world.calm_down();
    }

    /// Every domain is within its limit and charged its real load, and no job is short of watts that lie unused.
    fn check_at_rest(&self) {
        // Raises under 5 W are held back, and limits round down.
        const UNUSED_W: f64 = 6.0 * (GPUS * NODES.len()) as f64;
        let world = &self.world;
        let (loads, limits) = (world.loads(), world.limits.last().unwrap());
        let view = world.ledger.topology_view(world.now);
        for (at, name) in DOMAINS.iter().enumerate() {
            let domain = view.domains.iter().find(|it| it.name == *name).unwrap();
            assert!(
                loads[at] <= limits[at] + 1e-6,
                "{name} stays over: {loads:?}"
            );
            assert!(
                (domain.charge_w - loads[at]).abs() <= 1.0,
                "{domain:?}, {loads:?}"
            );
        }
        let status = world.ledger.status(world.now);
        assert_eq!((&status.faults, &status.silent), (&vec![], &vec![]));
        let groups = world.ledger.group_views(true);
        for (at, node) in world.nodes.iter().enumerate() {
            let is_full = above(at)
                .iter()
                .any(|it| limits[*it] - loads[*it] < UNUSED_W);
            let is_admins = groups
                .iter()
                .any(|it| it.job_id.is_none() && it.gpus.contains_key(&node.name));
            for (slot, limit) in node.limits().into_iter().enumerate().filter(|_| !is_admins) {
                let mut holds = node.record.open_holds();
                let hold = holds.find(|hold| Some(hold.job.id) == self.owners[at][slot]);
                let target = hold.map_or(RANGE.min, |hold| {
                    hold.request.cap.map_or(RANGE.max, |cap| cap.of(RANGE.max))
                });
                assert!(
                    limit == target || (limit < target && is_full),
                    "GPU {slot} of n{at} rests at {limit} of {target}; loads {loads:?} of {limits:?}"
                );
            }
        }
    }

    fn check_that_all_watts_come_back(&mut self) {
        while !self.running.is_empty() {
            self.end_job();
        }
        for name in GROUPS {
            let admin = self.world.admin();
            self.world
                .ledger
                .change_group(name, GroupChange::Delete, Terms::default(), admin)
                .ok();
        }
        self.calm_down();
        self.check_at_rest();
        assert_eq!(self.world.ledger.group_views(false), []);
        assert!(
            self.world
                .nodes
                .iter()
                .all(|node| node.record.holds.is_empty())
        );
    }
}

/// Returns how many raises it checked.
fn play(seed: u64) -> usize {
    let mut disorder = Disorder::new(seed, "MaxP");
    for _ in 0..2 {
        (0..STEPS / 2).for_each(|_| disorder.step());
        disorder.calm_down();
        disorder.check_at_rest();
    }
    disorder.check_that_all_watts_come_back();
    disorder.world.raises
}

#[test]
fn in_any_disorder_no_raise_breaks_a_limit_and_all_watts_come_back() {
    let seeds = std::env::var("LEDGER_SEEDS").map_or(SEEDS, |range| {
        let (first, end) = range.split_once("..").expect("write LEDGER_SEEDS=0..100");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut raises, mut failed) = (0, Vec::new());
    for seed in seeds.clone() {
        match std::panic::catch_unwind(|| play(seed)) {
            Ok(checked) => raises += checked,
            Err(_) => failed.push(seed),
        }
    }
    assert!(
        failed.is_empty(),
        "these seeds failed, as printed above: {failed:?}"
    );
    assert!(
        raises > 20 * seeds.count(),
        "only {raises} raises were checked"
    );
}
