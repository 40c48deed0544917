//! The cluster's health, and the load on its topology.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist::fold;
use libpower::protocol::status::{
    DomainView, GroupTrouble, NodeCharge, NodeTrouble, StatusView, TopologyView,
};
use libpower::topology::{DomainId, Loads, round_down, round_up};
use libpower::units::{Milliwatts, Timestamp, Watts};

use crate::node::{GpuEntry, NodeEntry, Standing};
use crate::{Ledger, SELF};

fn by_message(troubles: Vec<(&str, String)>) -> Vec<NodeTrouble> {
    let mut nodes: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (node, message) in troubles {
        nodes.entry(message).or_default().push(node);
    }
    nodes
        .into_iter()
        .map(|(message, nodes)| NodeTrouble {
            nodes: fold(nodes),
            message,
        })
        .collect()
}

fn kept_config(error: &str) -> String {
    format!("the last good config stays in force until the file is mended: {error}")
}

impl Ledger {
    pub(crate) fn agent_is_alive(&self, node: &NodeEntry, now: Timestamp) -> bool {
        node.live
            .agent_heard
            .is_some_and(|heard| now.since(heard) < self.timing.silent_after)
    }

    /// Each node's load by measurement. It is infinite where there is none, which carries up to its domains.
    pub(super) fn draws(&self, now: Timestamp) -> Vec<f64> {
        let mut draws = self.site.topology.base_loads();
        for (node, place) in self
            .nodes
            .iter()
            .filter_map(|node| Some((node, node.live.place?.index())))
        {
            let measured = node
                .gpus
                .iter()
                .map(|gpu| gpu.state.reading?.draw.map(Milliwatts::round_down))
                .sum::<Option<Watts>>();
            let measured = measured
                .filter(|_| self.agent_is_alive(node, now))
                .map_or(f64::INFINITY, Watts::as_f64);
            draws[place] = if node.absent {
                0.0
            } else {
                draws[place] + measured
            };
        }
        draws
    }

    pub(super) fn domain_views(&self, draws: &[f64]) -> Vec<DomainView> {
        let finite = |watts: f64| watts.is_finite().then_some(watts);
        let (charged, drawn) = (
            self.charged_loads(),
            Loads::new(&self.site.topology, &self.limits, draws),
        );
        let views = self
            .site
            .topology
            .domains()
            .iter()
            .zip((0..).map(DomainId))
            .map(|(domain, id)| DomainView {
                name: domain.name.clone(),
                limit_w: finite(self.limits[id.index()]),
                rated_w: domain.limit_w,
                charge_w: round_up(charged.load(id)),
                draw_w: finite(drawn.load(id)).map(round_up),
                headroom_w: finite(charged.headroom(id)).map(round_down),
            });
        views.collect()
    }

    pub fn topology_view(&self, now: Timestamp) -> TopologyView {
        let draws = self.draws(now);
        let charges = self.node_loads(|_, gpu| gpu.charge).watts;
        let floor = |gpu: &GpuEntry| {
            gpu.info
                .bounds(gpu.state.site_limit())
                .map_or(gpu.charge, |bounds| {
                    self.policy
                        .default_bundle()
                        .power_range(&gpu.info.model, bounds, None)
                        .floor
                        .min(bounds.ceiling)
                })
        };
        let nodes = self
            .site
            .topology
            .nodes()
            .iter()
            .enumerate()
            .map(|(at, node)| NodeCharge {
                name: node.name.clone(),
                charge_w: round_up(charges[at]),
                draw_w: draws[at].is_finite().then_some(draws[at]),
            });
        let reported = self.nodes.iter().filter(|node| node.driver.is_some());
        TopologyView {
            topology: self.site.topology.clone(),
            domains: self.domain_views(&draws),
            nodes: nodes.collect(),
            gpu_floors_w: reported
                .map(|node| {
                    (
                        node.name.clone(),
                        node.gpus.iter().map(floor).sum::<Watts>().as_f64(),
                    )
                })
                .collect(),
        }
    }

    pub fn status(&self, now: Timestamp) -> StatusView {
        let mut domains = self.domain_views(&self.draws(now));
        domains.retain(|domain| domain.limit_w.is_some());
        let spare = |domain: &DomainView| {
            domain.headroom_w.unwrap_or_default() / domain.limit_w.unwrap_or_default().max(1.0)
        };
        domains.sort_by(|a, b| spare(a).total_cmp(&spare(b)));
        let over_limit: Vec<DomainView> = domains
            .iter()
            .filter(|domain| domain.headroom_w < Some(0.0))
            .cloned()
            .collect();

        let mut node_modes: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for (node, mode) in self
            .nodes
            .iter()
            .filter_map(|node| Some((node, node.mode.filter(|mode| *mode != self.site.mode)?)))
        {
            node_modes
                .entry(mode.to_string())
                .or_default()
                .push(&node.name);
        }
        let (starved, throttled) = self.short_groups();
        let (silent, faults) = (self.silent_nodes(now), self.faulty_nodes());
        let gpus = || {
            self.nodes
                .iter()
                .filter(|node| !node.absent)
                .flat_map(|node| &node.gpus)
        };
        StatusView {
            healthy: over_limit.is_empty()
                && starved.is_empty()
                && silent.is_empty()
                && faults.is_empty(),
            mode: self.site.mode,
            steering: self.steering_view(),
            node_modes: node_modes
                .into_iter()
                .map(|(mode, nodes)| (mode, fold(nodes)))
                .collect(),
            nodes: self.nodes.iter().filter(|node| !node.absent).count(),
            gpus: gpus().count(),
            gpus_in_use: gpus().filter(|gpu| gpu.live.claim.is_some()).count(),
            groups: self
                .groups
                .values()
                .filter(|group| group.job().is_none_or(|job| !job.nodes.is_empty()))
                .count(),
            domains,
            over_limit,
            cuts: self.site.cuts.clone(),
            throttled,
            starved,
            silent,
            faults,
        }
    }

    /// The groups that have a GPU beneath its floor, and the others that are beneath their targets.
    pub(super) fn short_groups(&self) -> (Vec<GroupTrouble>, Vec<GroupTrouble>) {
        let mut short = BTreeMap::new();
        for gpu in self.nodes.iter().flat_map(|node| &node.gpus) {
            let Some((claim, grant)) = gpu
                .live
                .claim
                .zip(gpu.grant)
                .filter(|(claim, grant)| *grant < claim.target)
                .filter(|_| gpu.live.standing != Standing::Steered)
            else {
                continue;
            };
            let Some(group) = self.groups.get(&claim.group) else {
                continue;
            };
            let (is_starved, trouble) = short.entry(claim.group).or_insert_with(|| {
                (
                    false,
                    GroupTrouble {
                        group: group.name.clone(),
                        gpus: 0,
                        granted_w: Watts(0),
                        target_w: Watts(0),
                        reason: self.cause_of(gpu).to_string(),
                    },
                )
            });
            *is_starved |= grant < claim.floor && gpu.live.standing != Standing::Waiting;
            trouble.gpus += 1;
            trouble.granted_w.0 += grant.0;
            trouble.target_w.0 += claim.target.0;
        }
        let pick = |wanted: bool| {
            short
                .values()
                .filter(|(is_starved, _)| *is_starved == wanted)
                .map(|(_, trouble)| trouble.clone())
                .collect()
        };
        (pick(true), pick(false))
    }

    pub(super) fn silent_nodes(&self, now: Timestamp) -> Vec<NodeTrouble> {
        let unknown = BTreeSet::from_iter(self.node_loads(|_, gpu| gpu.charge).unknown);
        let needs_agent = |node: &&NodeEntry| node.live.place.is_some() || node.has_agent;
        let silent = self
            .nodes
            .iter()
            .filter(needs_agent)
            .filter(|node| !node.absent && !self.agent_is_alive(node, now));
        let explain = |node: &NodeEntry| match node.live.place {
            None => "the agent has stopped reporting",
            Some(place) if unknown.contains(&place) => {
                "never reported and has no max_load, so nothing under its domains rises; start \
                 `gpupower-hook agent`, set max_load, or run `gpupower node forget`"
            }
            Some(_) if node.driver.is_none() => {
                "never reported, and is charged its maximum load; start `gpupower-hook agent`"
            }
            Some(_) => {
                "no agent is reporting, so it keeps its last charge; start `gpupower-hook agent`, \
                 or run `gpupower node forget` if it is gone"
            }
        };
        by_message(
            silent
                .map(|node| (node.name.as_str(), explain(node).to_owned()))
                .collect(),
        )
    }

    pub(super) fn faulty_nodes(&self) -> Vec<NodeTrouble> {
        let mut faults = Vec::from_iter(
            self.config_error
                .iter()
                .map(|error| (SELF, kept_config(error))),
        );
        for node in self.nodes.iter().filter(|node| !node.absent) {
            let lost = node.unreadable.iter().map(|index| {
                format!("GPU {index} cannot be opened; it may have fallen off the bus")
            });
            let blind = node
                .open_allocations()
                .filter(|allocation| allocation.has_unknown_gpus);
            let unidentified = blind.map(|allocation| {
                let job = allocation.job.id;
                format!("job {job} has GPUs here that could not be identified; `gpupower job {job}` says why")
            });
            let of_gpus = node.gpus.iter().filter_map(|gpu| {
                let late = gpu
                    .live
                    .overdue
                    .then(|| "missed its deadline to lower, and counts as fixed load".to_owned());
                let troubles: Vec<String> =
                    gpu.state.fault.clone().into_iter().chain(late).collect();
                (!troubles.is_empty())
                    .then(|| format!("GPU {}: {}", gpu.info.index, troubles.join("; ")))
            });
            faults.extend(
                node.problem
                    .clone()
                    .into_iter()
                    .chain(
                        node.live
                            .mig_inventory
                            .as_ref()
                            .and_then(|mig_inventory| mig_inventory.trouble.clone()),
                    )
                    .chain(node.live.config_error.as_deref().map(kept_config))
                    .chain(node.live.unknown_jobs.iter().map(|job| {
                        format!(
                            "job {job} runs on GPUs here without a record, because its Prolog was \
                             lost; a running agent adopts it"
                        )
                    }))
                    .chain(unidentified)
                    .chain(lost)
                    .chain(of_gpus)
                    .map(|message| (node.name.as_str(), message)),
            );
        }
        by_message(faults)
    }
}
