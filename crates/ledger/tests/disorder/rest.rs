//! What must hold once every fault is mended.

use ledger::views;
use libpower::allocation::Cause;
use libpower::converge::NodeStorage;
use libpower::profile::ProfileSet;
use libpower::units::Watts;

use crate::admin;
use crate::orders::{Group, shown_limits};
use crate::play::Game;
use crate::shares::{Claim, Holder, Shares};
use crate::site::{DOMAINS, GPUS, NODES, OUTSIDER, RANGE};
use crate::slurm::Allocation;
use crate::tally::Event;

impl Game {
    /// Every domain is within its limit and charged its real load, and every GPU has what the rules give it.
    pub fn check_at_rest(&mut self) {
        self.calm_down();
        let (world, ledger) = (&self.world, &self.world.server.ledger);
        // A cut may hold for longer after trouble with the clock. `Orders::check` bounds these limits.
        world.check_orders("rule 7: an acknowledged change does not hold");
        let (loads, limits) = (world.loads(), shown_limits(ledger, world.wall()));
        let view = views::topology_view(ledger, world.wall());
        for (at, name) in DOMAINS.iter().enumerate() {
            let domain = view.domains.iter().find(|it| it.name == *name).unwrap();
            assert!(
                loads[at] <= limits[at] + 1e-6,
                "rule 1: {name} stays over: {loads:?} of {limits:?}"
            );
            assert!(
                (domain.charge_w - loads[at]).abs() <= 1.0,
                "{domain:?} has {loads:?}"
            );
        }
        let mut status = views::status(ledger, world.wall());
        status
            .faults
            .retain(|fault| !fault.message.contains("outside the topology"));
        assert_eq!((&status.faults, &status.silent), (&vec![], &vec![]));

        let gpus = std::array::from_fn(|node| {
            let limits = self.world.nodes[node].machine.limits();
            std::array::from_fn(|slot| (limits[slot], self.holder(node, slot)))
        });
        let shares = Shares { limits, gpus };
        for (node, slot) in (0..NODES.len()).flat_map(|node| (0..GPUS).map(move |it| (node, it))) {
            shares.check(node, slot);
            self.check_record(node, slot, &shares.gpus[node][slot]);
        }
        admin::set_steering(&mut self.world, true);
    }

    /// The run that Slurm has on a GPU, if the node has a record of that.
    fn recorded_owner(&self, node: usize, slot: usize) -> Option<&Allocation> {
        let machine = &self.world.nodes[node].machine;
        let (run, record) = (self.slurm.owner(node, slot)?, machine.load().unwrap());
        let uuid = &machine.inventory.gpus[slot].uuid;
        let mut open = record.open_allocations();
        open.any(|it| it.job == run.job && it.gpu(uuid).is_some())
            .then_some(run)
    }

    fn ceiling(&self, node: usize, slot: usize) -> Watts {
        let machine = &self.world.nodes[node].machine;
        let record = machine.load().unwrap();
        let found = record.settings_to_restore(&machine.inventory.gpus[slot].uuid);
        let site = found.unwrap_or(machine.settings[slot].get()).limit.unwrap();
        self.world.orders.node_cap(node).unwrap_or(site.round_up())
    }

    fn holder(&self, node: usize, slot: usize) -> Holder {
        let machine = &self.world.nodes[node].machine;
        let uuid = &machine.inventory.gpus[slot].uuid;
        let run = self.recorded_owner(node, slot);
        // A requeued job that has lost both its Epilog and its next Prolog keeps its earlier run's allocation.
        let record = machine.load().unwrap();
        let is_held = record.open_allocations().any(|it| it.gpu(uuid).is_some());
        if run.is_none() && (is_held || self.slurm.owner(node, slot).is_some()) {
            let desired = views::desired_state(&self.world.server.ledger, machine.name);
            return match desired.grant(uuid) {
                Some(grant) if grant.cause == Cause::Idle => Holder::Idle,
                _ => Holder::Unrecorded,
            };
        }
        let job = run.map(|run| self.job_claim(run, node, slot));
        match (self.world.orders.groups.active_on(node), job) {
            (Some((_, group)), job) => Holder::Known(self.group_claim(&group, job, node, slot)),
            (None, Some(job)) => Holder::Known(job),
            (None, None) => Holder::Idle,
        }
    }

    fn job_claim(&self, run: &Allocation, node: usize, slot: usize) -> Claim {
        let orders = &self.world.orders;
        let cap = orders.job_cap(&run.job).or(run.request.cap);
        let asked = cap.map_or(RANGE.max, |cap| cap.of(RANGE.max));
        let target = asked.min(self.ceiling(node, slot));
        let floor = orders.config.floor().min(target);
        let gives_up_watts = self.slurm.is_shown_suspended(run) && node != OUTSIDER;
        Claim {
            priority: orders.config.priority(run.job.partition.as_ref().unwrap()),
            floor,
            target: if gives_up_watts { floor } else { target },
            nodes: run.slots.keys().copied().collect(),
            may_yield: false,
        }
    }

    /// A job on an admin's GPU runs within that group's grant.
    fn group_claim(&self, group: &Group, job: Option<Claim>, node: usize, slot: usize) -> Claim {
        let pinned = group.nodes[NODES[node]].as_ref();
        let most = job.map_or(self.ceiling(node, slot), |job| job.target);
        let target = pinned.map_or(most, |limits| limits[slot].min(most));
        let floor = self.world.orders.config.floor().min(target);
        let nodes = (0..OUTSIDER).filter(|it| group.nodes.contains_key(NODES[*it]));
        Claim {
            priority: group.priority.0,
            floor: if group.is_rigid { target } else { floor },
            target,
            nodes: nodes.collect(),
            may_yield: group.may_yield,
        }
    }

    fn check_record(&mut self, node: usize, slot: usize, (limit, holder): &(Watts, Holder)) {
        let machine = &self.world.nodes[node].machine;
        let (uuid, settings) = (
            &machine.inventory.gpus[slot].uuid,
            machine.settings[slot].get(),
        );
        let record = machine.load().unwrap();
        let site = record.settings_to_restore(uuid).unwrap_or(settings);
        let allocation = record
            .open_allocations()
            .find_map(|allocation| Some((allocation, allocation.gpu(uuid)?)));
        let Some((allocation, used)) = allocation else {
            if node == OUTSIDER {
                assert_eq!(settings, machine.as_found, "rule 3: {uuid} is not restored");
            } else if self.slurm.owner(node, slot).is_none() {
                assert_eq!(
                    settings.profiles,
                    Some(ProfileSet::default()),
                    "rule 3: {uuid} is not idle"
                );
                assert!(
                    *limit <= self.ceiling(node, slot),
                    "rule 3: {uuid} idles above its site limit"
                );
            }
            return;
        };
        let mut running = self.slurm.running.iter();
        assert!(
            running.any(|run| run.job.id == allocation.job.id && run.slots.contains_key(&node)),
            "{uuid} is still held by job {}",
            allocation.job.id
        );
        let (Some(run), Holder::Known(claim)) = (self.recorded_owner(node, slot), holder) else {
            return;
        };
        assert!(
            machine.is_the_site_s(slot, site),
            "rule 3: {uuid} takes {site:?} for the site's"
        );
        assert_eq!(
            settings.profiles,
            Some(allocation.request.profiles),
            "{uuid}"
        );
        assert!(
            *limit >= claim.floor.min(self.world.orders.config.floor()) || used.starved,
            "rule 5: {uuid} is at {limit}, and not recorded as starved"
        );
        for (event, has_happened) in [
            (
                Event::SuspendedGpuAtRest,
                self.slurm.is_shown_suspended(run),
            ),
            (Event::ThrottledGpuAtRest, *limit < claim.target),
            (Event::StarvedGpuAtRest, *limit < claim.floor),
        ] {
            self.world.tally.add(event, usize::from(has_happened));
        }
    }

    pub fn check_that_all_watts_come_back(&mut self) {
        while !self.slurm.running.is_empty() {
            self.slurm.end_job(&mut self.dice, &mut self.world);
        }
        admin::take_all_back(&mut self.world);
        self.check_at_rest();
        assert_eq!(
            views::groups(&self.world.server.ledger, false),
            [],
            "groups have leaked"
        );
        for node in &self.world.nodes {
            let (name, files) = (node.machine.name, node.machine.files.borrow());
            assert!(files.outbox.is_empty(), "{name} keeps its outbox");
            assert!(
                node.owed.is_empty(),
                "{name} has lost the records {:?}",
                node.owed
            );
        }
    }

    /// On a node without an agent, a job keeps what its Prolog could get. An idle cluster has all that it wants.
    pub fn check_that_a_hook_alone_gets_the_watts(&mut self) {
        let (node, slot) = (self.dice.below(OUTSIDER), self.dice.below(GPUS));
        let world = &mut self.world;
        world.nodes[node].has_agent = false;
        world.kill_processes(node);
        world.run_smoothly(250);
        world.pass(21_000);
        world.run_smoothly(1500);
        let run = self.slurm.new_job([(node, vec![slot])].into());
        if self.dice.one_in(2) {
            crate::slurm::admit(&run, world);
        }
        world.run_smoothly(self.dice.pick(&[0, 250, 6000]));
        world.prolog(node, &run.job, run.request, &[slot]);
        world.run_smoothly(4000);
        let limit = world.nodes[node].machine.limits()[slot];
        assert_eq!(
            limit,
            self.ceiling(node, slot),
            "a job without an agent is left beneath its target"
        );
    }
}
