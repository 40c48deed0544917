//! Whether a job may start, and the GPUs that are reserved for it until its Prolog.

use libpower::dps::{DpsStage, can_be_met};
use libpower::job::Job;
use libpower::protocol::admission::{Admission, Gpus, JobStart};
use libpower::run::{GroupId, Run};
use libpower::topology::Loads;
use libpower::units::{SlurmIndex, Timestamp, Watts};

use crate::group::JobGroup;
use crate::node::{GpuEntry, NodeEntry};
use crate::{Entry, Ledger};

impl Ledger {
    /// PrologSlurmctld.
    pub fn admit(&mut self, start: JobStart, now: Timestamp) -> Admission {
        let is_repeat = |live: &JobGroup| {
            live.ending_since.is_none()
                && (&live.run.job, live.run.request) == (&start.job, start.request)
        };
        if start.dps != DpsStage::Planned && self.live_runs(start.job.id).any(is_repeat) {
            return Admission::Admitted;
        }
        let priority = self.policy.priorities.of(&start.job);
        let mut run = Run {
            priority,
            node_count: start.nodes.len(),
            job: start.job,
            title: start.title,
            alias: start.alias,
            request: start.request,
            started: now,
            ..Run::default()
        };
        self.place_run(&mut run, &start.nodes, start.gpus != Gpus::None);
        let mut dps_refusal = None;
        match start.dps {
            DpsStage::Planned if run.job_policy.refusal.is_none() => {
                return Admission::AskDps {
                    profiles: run.profiles(),
                    bundle: run.bundle,
                    priority: run.priority,
                };
            }
            DpsStage::Tried(outcome) => {
                dps_refusal = outcome.refusal(&run.request);
                run.dps = Some(outcome);
            }
            _ => {}
        }
        let is_under_domain = |node: &String| self.site.topology.node_id(node).is_some();
        let has_budget = self.budget_of(&run).is_some() || start.nodes.iter().any(is_under_domain);
        let gpus = match start.gpus {
            Gpus::NotAsked if has_budget || run.job_policy.refusal.is_some() => {
                return Admission::AskForGpus;
            }
            Gpus::At(gpus) => gpus,
            _ => Vec::new(),
        };

        self.end_job(
            &Job {
                restart_count: u32::MAX,
                ..run.job.clone()
            },
            now,
        );
        run.id = self.new_group_id();
        if let Some(reason) = run.job_policy.refusal.take() {
            return self.refuse(run, reason, true, now);
        }
        if let Some(reason) = dps_refusal {
            let for_good = !can_be_met(&run.request);
            return self.refuse(run, reason, for_good, now);
        }
        self.start_group(run.clone(), now);
        let places: Vec<usize> = gpus
            .iter()
            .filter_map(|(node, indices)| self.reserve(run.id, node, indices, now))
            .collect();
        let is_its = |_: &NodeEntry, gpu: &GpuEntry| gpu.reserved == Some(run.id);
        let shortfall = (run.request.strict && !places.is_empty())
            .then(|| self.shortfall(&self.trial(), &places, is_its))
            .flatten();
        let Some(shortfall) = shortfall else {
            return Admission::Admitted;
        };

        let for_good = !self.could_ever_fit(&run, &places);
        let remedy = if for_good {
            "It would not fit on an idle cluster either: lower"
        } else {
            "Try again later, lower"
        };
        for place in places {
            self.unreserve(run.id, place, now);
        }
        self.refuse(
            run,
            format!(
                "the strict job cannot have its target: {shortfall}. {remedy} --gpu-power-cap, or \
                 drop --gpu-power-strict"
            ),
            for_good,
            now,
        )
    }

    fn refuse(&mut self, run: Run, reason: String, for_good: bool, now: Timestamp) -> Admission {
        self.log_own(now, format!("refused job {}: {reason}", run.job.id));
        self.journal.push(Entry::Run(Run {
            ended: Some(now),
            refusal: Some(reason.clone()),
            ..run
        }));
        Admission::Refused { reason, for_good }
    }

    /// Puts a job's whole GPUs on one budgeted node into the fit ahead of its Prolog.
    fn reserve(
        &mut self,
        group: GroupId,
        name: &str,
        indices: &[SlurmIndex],
        now: Timestamp,
    ) -> Option<usize> {
        let place = *self.node_places.get(name)?;
        let in_pool_budget = self
            .budget_of(&self.groups.get(&group)?.job()?.run)
            .is_some();
        let node = &mut self.nodes[place];
        (!node.absent && (node.live.place.is_some() || in_pool_budget)).then_some(())?;
        let devices = indices
            .iter()
            .filter_map(|index| node.slurm_order.get(index.0 as usize)?.as_ref());
        for device in devices.filter(|device| device.slice_uuid.is_none()) {
            node.gpus
                .iter_mut()
                .filter(|gpu| gpu.info.uuid == device.gpu_uuid)
                .for_each(|gpu| gpu.reserved = Some(group));
        }
        node.has_group(group).then_some(())?;
        // Even a node without an agent is about to speak, through its Prolog.
        node.live.awake_until = node
            .live
            .awake_until
            .max(Some(now + self.timing.lower_deadline));
        self.recount_node(group, place, now);
        self.refresh_claims(place, now);
        Some(place)
    }

    fn could_ever_fit(&self, run: &Run, places: &[usize]) -> bool {
        let watts = |_: &NodeEntry, gpu: &GpuEntry| match (gpu.live.claim, gpu.info.range) {
            (Some(claim), _) if gpu.reserved == Some(run.id) => claim.target,
            (_, range) => range.map_or(gpu.charge, |range| range.min),
        };
        let targets = places
            .iter()
            .flat_map(|place| &self.nodes[*place].gpus)
            .filter(|gpu| gpu.reserved == Some(run.id))
            .filter_map(|gpu| Some(gpu.live.claim?.target));
        if self
            .budget_of(run)
            .is_some_and(|(_, budget)| targets.sum::<Watts>() > budget)
        {
            return false;
        }
        let mut loads = self.node_loads(watts);
        let topology = &self.site.topology;
        // A node that has not reported yet may turn out to need far less than it is charged.
        for place in self
            .nodes
            .iter()
            .filter(|node| node.driver.is_none())
            .filter_map(|node| node.live.place)
        {
            loads.watts[place.index()] = topology.nodes()[place.index()].base_w;
        }
        let mut loads = Loads::new(topology, &topology.limits(), &loads.watts);
        places
            .iter()
            .filter_map(|place| self.nodes[*place].live.place)
            .all(|node| loads.try_add(node, 0.0).is_ok())
    }
}
