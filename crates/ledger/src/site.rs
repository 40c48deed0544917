//! What admins set for the whole site: the topology, cuts of its limits, and modes.

use std::collections::BTreeSet;

use libpower::allocation::EndedBy;
use libpower::hostlist::fold;
use libpower::pool::Pools;
use libpower::protocol::operation::Operation;
use libpower::protocol::settings::Cut;
use libpower::protocol::sync::Mode;
use libpower::span::Span;
use libpower::text::{count, nearest, quote};
use libpower::topology::{DomainId, Topology};
use libpower::units::Timestamp;
use serde::{Deserialize, Serialize};

use crate::group::Member;
use crate::operations::Made;
use crate::{Actor, Ledger, Refusal};

const TIME_TO_OBJECT: std::time::Duration = std::time::Duration::from_secs(2);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Site {
    pub(super) topology: Topology,
    pub(super) cuts: Vec<Cut>,
    pub(super) mode: Mode,
    pub(super) pools: Pools,
    pub(super) steering_is_off: bool,
    /// The last change of the partitions.
    pub(super) mig: Option<crate::mig::MigChange>,
}

impl Ledger {
    pub fn topology(&self) -> &Topology {
        &self.site.topology
    }

    pub fn set_topology(&mut self, topology: Topology, actor: Actor) {
        if topology != self.site.topology {
            let (domains, nodes) = (
                count(topology.domains().len(), "domain"),
                count(topology.nodes().len(), "node"),
            );
            self.log(actor, format!("loaded a topology of {domains} and {nodes}"));
            for cut in self
                .site
                .cuts
                .extract_if(.., |cut| topology.domain_id(&cut.domain).is_none())
                .collect::<Vec<_>>()
            {
                self.log(
                    actor,
                    format!(
                        "dropped the cut of {} to {}, since the topology no longer has that domain",
                        cut.domain, cut.limit
                    ),
                );
            }
            self.site.topology = topology;
            self.unsaved.site = true;
            self.place_nodes(actor.now);
        }
    }

    /// Ties the nodes to the topology, whose numbering may have changed.
    pub(super) fn place_nodes(&mut self, now: Timestamp) {
        for name in self
            .site
            .topology
            .nodes()
            .iter()
            .map(|node| node.name.clone())
            .collect::<Vec<_>>()
        {
            self.enrol(&name);
        }
        for place in 0..self.nodes.len() {
            let node = &mut self.nodes[place];
            node.live.place = self.site.topology.node_id(&node.name);
            for gpu in &mut node.gpus {
                (gpu.live.fitted, gpu.live.steered, gpu.live.standing) = Default::default();
                if node.live.place.is_some() {
                    gpu.charge = gpu.charge.max(gpu.state.max_pending_limit);
                }
            }
            if node.last_report.is_some() {
                self.refresh_claims(place, now);
                self.reissue(place, now);
            }
        }
        self.limits = self.limits_at(now);
        self.needs_fit = true;
    }

    fn limits_at(&self, time: Timestamp) -> Vec<f64> {
        let rated = self.site.topology.limits();
        let mut limits = rated.clone();
        for cut in self
            .site
            .cuts
            .iter()
            .filter(|cut| cut.from_ms <= time && cut.until_ms.is_none_or(|until| time < until))
        {
            if let Some(at) = self
                .site
                .topology
                .domain_id(&cut.domain)
                .map(DomainId::index)
            {
                limits[at] = limits[at].min(cut.watts(rated[at]));
            }
        }
        limits
    }

    /// Starts and ends the cuts whose time has come.
    pub(super) fn apply_cuts(&mut self, now: Timestamp) {
        if self.site.cuts.is_empty() {
            return;
        }
        let limits = self.limits_at(now);
        for at in (0..limits.len())
            .filter(|at| limits[*at] != self.limits[*at])
            .collect::<Vec<_>>()
        {
            let limit = if limits[at].is_finite() {
                format!("{} W", limits[at])
            } else {
                "lifted".to_owned()
            };
            self.log_own(
                now,
                format!(
                    "the limit of {} is now {limit}, as scheduled",
                    self.domain_name(DomainId(at as u32))
                ),
            );
            self.needs_fit = true;
        }
        self.limits = limits;
        let expired = self
            .site
            .cuts
            .extract_if(.., |cut| cut.until_ms.is_some_and(|until| until <= now));
        self.unsaved.site |= expired.count() > 0;
    }

    fn known_domain(&self, name: &str) -> Result<DomainId, Refusal> {
        self.site.topology.domain_id(name).ok_or_else(|| {
            Refusal(
                match nearest(
                    name,
                    self.site
                        .topology
                        .domains()
                        .iter()
                        .map(|domain| domain.name.as_str()),
                ) {
                    Some(nearest) => format!(
                        "there is no domain {} (nearest: {nearest}); `gpupower topology show` \
                         lists them",
                        quote(name)
                    ),
                    None => "there are no domains; set server.topology in gpupower.toml, and run \
                             `gpupower topology reload`"
                        .to_owned(),
                },
            )
        })
    }

    /// A cut that starts now replaces those in force on its domain. Where scheduled cuts overlap, the lowest holds.
    pub fn cut_domain(
        &mut self,
        mut cut: Cut,
        dry_run: bool,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        let (name, now) = (cut.domain.clone(), actor.now);
        let domain = self.known_domain(&name)?;
        let rated = self.site.topology.limits()[domain.index()];
        let watts = cut.watts(rated);
        if watts.is_infinite() {
            return Err(Refusal(format!(
                "{name} has no limit to take a share of; give --limit in watts"
            )));
        }
        if watts > rated {
            return Err(Refusal(format!(
                "{watts} W is above the {rated} W that the topology gives {name}; to raise that, \
                 edit the topology and reload it"
            )));
        }
        cut.from_ms = cut.from_ms.max(now);
        if cut.until_ms.is_some_and(|until| until <= cut.from_ms) {
            return Err(Refusal(
                "the cut would end before now; check --at and --for".to_owned(),
            ));
        }
        let start = if cut.from_ms > now {
            format!(" in {}", Span(cut.from_ms.since(now)))
        } else {
            String::new()
        };
        let length = cut
            .until_ms
            .map(|until| format!(" for {}", Span(until.since(cut.from_ms))))
            .unwrap_or_default();
        let mut cuts = self.site.cuts.clone();
        cuts.retain(|old| old.domain != name || old.from_ms.max(now) != cut.from_ms);
        let from = cut.from_ms;
        cuts.push(cut);
        Ok(self.replace_cuts(
            cuts,
            domain,
            from,
            Made::new(
                "domain-set",
                format!("limited {name} to {watts} W{start}{length}"),
            ),
            dry_run,
            actor,
        ))
    }

    /// Drops a domain's cuts, scheduled ones too.
    pub fn reset_domain(
        &mut self,
        name: &str,
        dry_run: bool,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        let domain = self.known_domain(name)?;
        let cuts = self
            .site
            .cuts
            .iter()
            .filter(|cut| cut.domain != name)
            .cloned()
            .collect();
        let made = Made::new(
            "domain-reset",
            format!("reset {name} to the topology's limit"),
        );
        Ok(self.replace_cuts(cuts, domain, actor.now, made, dry_run, actor))
    }

    fn replace_cuts(
        &mut self,
        cuts: Vec<Cut>,
        domain: DomainId,
        from: Timestamp,
        mut made: Made,
        dry_run: bool,
        actor: Actor,
    ) -> Operation {
        self.refit(actor.now);
        let old = std::mem::replace(&mut self.site.cuts, cuts);
        self.limits = self.limits_at(from);
        let trial = self.trial();
        let under = BTreeSet::from([domain]);
        let places: Vec<usize> = (0..self.nodes.len())
            .filter(|at| {
                self.nodes[*at]
                    .live
                    .place
                    .is_some_and(|node| self.lies_under(node, &under))
            })
            .collect();
        made.operation.losses = self.losses(&trial, |_, _| false);
        made.operation.dry_run = dry_run;
        let warning = self.floor_excess(&trial, &places);
        if dry_run {
            self.site.cuts = old;
        } else {
            self.unsaved.site = true;
            self.needs_fit = true;
            self.log(actor, made.operation.status.diag_msg.clone());
        }
        self.limits = self.limits_at(actor.now);
        made.operation
            .status
            .diag_msg
            .extend(warning.map(|warning| format!("; {warning}")));
        made.nodes = places
            .into_iter()
            .filter(|_| from <= actor.now)
            .map(|place| (place, Member::default()))
            .collect();
        self.track(made, actor.now)
    }

    /// Sets the mode of some nodes, or of the cluster and so of every node.
    pub fn set_mode(
        &mut self,
        mode: Mode,
        nodes: Option<&[String]>,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        let places: Vec<usize> = match nodes {
            Some(nodes) => self.known_nodes(nodes)?,
            None => {
                self.site.mode = mode;
                self.unsaved.site = true;
                (0..self.nodes.len()).collect()
            }
        };
        let message = format!(
            "set {} to {mode} mode",
            nodes.map_or("the cluster".to_owned(), fold)
        );
        self.log(actor, message.clone());
        let mut made = Made::new("mode", message);
        for place in places {
            self.reissue(place, actor.now);
            self.unsaved.nodes.insert(place);
            let node = &mut self.nodes[place];
            node.mode = nodes.map(|_| mode);
            // The node is about to write its limits as found, whatever the budget says.
            for gpu in node.gpus.iter_mut().filter(|_| mode == Mode::Restore) {
                gpu.charge = gpu.charge.max(gpu.state.found_limit.unwrap_or_default());
                gpu.granted_in = node.generation;
            }
            // Without an agent, a node learns its mode before its next hook writes anything. Only a restore is left undone.
            let must_confirm = node.has_agent
                || (mode == Mode::Restore
                    && node.gpus.iter().any(|gpu| gpu.state.found_limit.is_some()));
            made.nodes
                .extend(must_confirm.then(|| (place, Member::default())));
        }
        self.needs_fit = true;
        Ok(self.track(made, actor.now))
    }

    /// Stops charging silent nodes, and ends what they held.
    pub fn forget_nodes(&mut self, names: &[String], actor: Actor) -> Result<Operation, Refusal> {
        let places = self.known_nodes(names)?;
        for place in places {
            if self.agent_is_alive(&self.nodes[place], actor.now) {
                self.forgetting_until = Some(actor.now + TIME_TO_OBJECT);
                self.reissue(place, actor.now);
            }
            self.mark_absent(place, actor.now);
            let node = &mut self.nodes[place];
            (node.gpus, node.slurm_order, node.driver, node.has_agent) = Default::default();
        }
        let message = format!(
            "forgot {}: charged nothing until it reports again",
            fold(names)
        );
        self.log(actor, message.clone());
        Ok(self.track(Made::new("node-forget", message), actor.now))
    }

    pub(super) fn mark_absent(&mut self, place: usize, now: Timestamp) {
        let node = &mut self.nodes[place];
        node.absent = true;
        node.live.awake_until = None;
        let reserved: BTreeSet<_> = node
            .gpus
            .iter_mut()
            .filter_map(|gpu| gpu.reserved.take())
            .collect();
        for group in reserved {
            self.recount_node(group, place, now);
        }
        // Not released: if the node is alive after all, its jobs' holds come back with its next report.
        self.end_allocations(place, EndedBy::LostRecord, now, |_| true);
        self.refresh_claims(place, now);
    }
}
