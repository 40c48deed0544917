//! What must hold once every fault is mended.

use ledger::{AdminCommand, views};
use libpower::allocation::Cause;
use libpower::converge::NodeStorage;
use libpower::profile::ProfileSet;

use crate::admin;
use crate::play::Game;
use crate::site::{self, DOMAINS, GPUS, OUTSIDER, RANGE, above};

/// Raises under 5 W are held back, and limits round down.
const UNUSED_W: f64 = 6.0 * (GPUS * OUTSIDER) as f64;

impl Game {
    /// Every domain is within its limit and charged its real load, and no job is short of watts that lie unused.
    pub fn check_at_rest(&mut self) {
        self.set_steering(false);
        self.calm_down();
        let (world, ledger) = (&self.world, &self.world.server.ledger);
        let (loads, limits) = (world.loads(), world.judge.limits());
        let view = views::topology_view(ledger, world.now);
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
        let mut status = views::status(ledger, world.now);
        status
            .faults
            .retain(|fault| !fault.message.contains("outside the topology"));
        assert_eq!((&status.faults, &status.silent), (&vec![], &vec![]));
        let groups = views::groups(ledger, true);
        // Idle GPUs give their watts up first, so they make no domain full.
        let wanted = site::loads(|node, slot| {
            let machine = &world.nodes[node].machine;
            let uuid = &machine.inventory.gpus[slot].uuid;
            let desired = views::desired_state(ledger, machine.name);
            match desired.grant(uuid) {
                Some(grant) if grant.cause == Cause::Idle => RANGE.min,
                _ => machine.limits()[slot],
            }
        });
        for (node, machine) in world.nodes.iter().map(|node| &node.machine).enumerate() {
            if !groups
                .iter()
                .any(|it| it.job_id.is_none() && it.gpus.contains_key(machine.name))
            {
                let is_full = above(node)
                    .iter()
                    .any(|it| limits[*it] - wanted[*it] < UNUSED_W);
                (0..GPUS).for_each(|slot| self.check_gpu_at_rest(node, slot, is_full));
            }
        }
        self.set_steering(true);
    }

    fn set_steering(&mut self, on: bool) {
        self.world.apply(AdminCommand::SetSteering { on }).unwrap();
    }

    fn check_gpu_at_rest(&self, node: usize, slot: usize, is_full: bool) {
        let machine = &self.world.nodes[node].machine;
        let (uuid, settings, limit) = (
            &machine.inventory.gpus[slot].uuid,
            machine.settings[slot].get(),
            machine.limits()[slot],
        );
        let record = machine.load().unwrap();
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
                let site = record.settings_to_restore(uuid).unwrap_or(settings);
                assert!(
                    settings.limit <= site.limit,
                    "rule 3: {uuid} idles above its site limit"
                );
            }
            return;
        };
        // A requeued job that has lost both its Epilog and its next Prolog keeps its earlier run's allocation.
        let is_running = self
            .slurm
            .running
            .iter()
            .any(|run| run.job.id == allocation.job.id && run.slots.contains_key(&node));
        assert!(
            is_running,
            "{uuid} is still held by job {}",
            allocation.job.id
        );
        if self
            .slurm
            .owner(node, slot)
            .is_none_or(|run| run.job != allocation.job)
        {
            return;
        }
        let site = record.settings_to_restore(uuid).unwrap_or(settings);
        assert!(
            machine.is_the_site_s(slot, site),
            "rule 3: {uuid} takes {site:?} for the site's"
        );
        let most = site.limit.unwrap().round_up();
        let target = allocation
            .request
            .cap
            .map_or(most, |cap| cap.of(RANGE.max).min(most));
        assert!(
            limit == target || (limit < target && is_full),
            "{uuid} rests at {limit} of {target}"
        );
        assert_eq!(
            settings.profiles,
            Some(allocation.request.profiles),
            "{uuid}"
        );
        let floor = target.0.min(RANGE.max.0 / 2);
        assert!(
            limit.0 >= floor || used.starved,
            "rule 5: {uuid} is at {limit}, and not recorded as starved"
        );
    }

    pub fn check_that_all_watts_come_back(&mut self) {
        while !self.slurm.running.is_empty() {
            self.slurm.end_job(&mut self.dice, &mut self.world);
        }
        admin::delete_groups(&mut self.world);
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
}
