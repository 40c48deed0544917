//! `gpu-policy`: limits for single GPUs, within their group's budget.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist::fold;
use libpower::protocol::groups::GpuPolicy;
use libpower::protocol::operation::{GpuPolicyResult, Operation, OperationStatus};
use libpower::run::GroupId;
use libpower::topology::{Loads, round_up};
use libpower::units::{Amount, GpuIndex, Watts};

use crate::group::{AdminGroup, Member, Phase};
use crate::node::GpuEntry;
use crate::operations::Made;
use crate::{Actor, Ledger, Refusal};

struct Pin {
    group: GroupId,
    place: usize,
    index: GpuIndex,
    minimum: Watts,
    asked: Watts,
    limit: Watts,
}

impl Ledger {
    pub fn set_gpu_policy(
        &mut self,
        policies: &[GpuPolicy],
        dry_run: bool,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        self.refit(actor.now);
        let mut pins = Vec::new();
        let mut places = BTreeSet::new();
        for policy in policies {
            let place = self.known_node(&policy.node)?;
            if !places.insert(place) {
                return Err(Refusal(format!(
                    "{} is given twice; give each node once",
                    policy.node
                )));
            }
            pins.extend(self.pins_for(place, &policy.limits)?);
        }
        self.fit_to_group_budgets(&mut pins);
        self.check_ancestors(&pins)?;

        let message = format!(
            "set GPU limits on {}",
            fold(policies.iter().map(|policy| &policy.node))
        );
        let mut made = Made::new("gpu-policy", message.clone());
        made.operation.dry_run = dry_run;
        made.operation.results = pins.iter().map(|pin| self.result_of(pin)).collect();
        for place in places {
            let gpus = pins
                .iter()
                .filter(|pin| pin.place == place)
                .map(|pin| pin.index)
                .collect();
            made.nodes.push((place, Member::of_gpus(gpus)));
        }
        if !dry_run {
            for id in pins.iter().map(|pin| pin.group).collect::<BTreeSet<_>>() {
                let own: Vec<_> = pins
                    .iter()
                    .filter(|pin| pin.group == id)
                    .map(|pin| (self.nodes[pin.place].name.clone(), pin))
                    .collect();
                self.amend_admin_group(id, actor.now, |admin| {
                    for (node, pin) in own {
                        admin
                            .members
                            .entry(node)
                            .or_default()
                            .pinned
                            .insert(pin.index, pin.limit);
                    }
                });
            }
            let limits: Vec<String> = pins.iter().map(|pin| pin.limit.0.to_string()).collect();
            self.log(actor, format!("{message}: {} W", limits.join(",")));
        }
        Ok(self.track(made, actor.now))
    }

    fn pins_for(&self, place: usize, limits: &[Amount]) -> Result<Vec<Pin>, Refusal> {
        let node = &self.nodes[place];
        let in_active_group = |gpu: &GpuEntry| {
            let group = self.admin_group_of(gpu).filter(|group| {
                group
                    .admin()
                    .is_some_and(|admin| admin.phase == Phase::Active)
            })?;
            Some((group.id, gpu.info.index, self.bounds_of(node, gpu)?))
        };
        let gpus: Vec<_> = node.gpus.iter().filter_map(in_active_group).collect();
        if gpus.is_empty() {
            return Err(Refusal(format!(
                "{} has no GPU in an admin's active resource group; add it to one, and activate \
                 that",
                node.name
            )));
        }
        if gpus.len() != limits.len() {
            return Err(Refusal(format!(
                "{} has {} GPUs in active resource groups, and {} limits were given; list one for \
                 each, in index order",
                node.name,
                gpus.len(),
                limits.len()
            )));
        }
        let pins = gpus
            .into_iter()
            .zip(limits)
            .map(|((group, index, bounds), amount)| {
                let asked = amount.of(bounds.full);
                Pin {
                    group,
                    place,
                    index,
                    minimum: bounds.range.min,
                    asked,
                    limit: bounds.range.clamp(asked.min(bounds.ceiling)),
                }
            });
        Ok(pins.collect())
    }

    /// Shrinks limits that together exceed their budget, each by the same share of its height above the minimum.
    fn fit_to_group_budgets(&self, pins: &mut [Pin]) {
        let mut budgets: BTreeMap<(GroupId, Option<usize>), Vec<&mut Pin>> = BTreeMap::new();
        for pin in pins {
            let only_node = (!self.is_shared(pin.group)).then_some(pin.place);
            budgets.entry((pin.group, only_node)).or_default().push(pin);
        }
        for ((id, only_node), pins) in budgets {
            let Some(admin) = self.groups.get(&id).and_then(|group| group.admin()) else {
                continue;
            };
            let minimums: Watts = pins.iter().map(|pin| pin.minimum).sum();
            let room = self.budget_left(admin, only_node, &pins).above(minimums);
            let wanted = pins
                .iter()
                .map(|pin| pin.limit)
                .sum::<Watts>()
                .above(minimums);
            for pin in pins.into_iter().filter(|_| wanted > room) {
                let height = u64::from(pin.limit.above(pin.minimum).0) * u64::from(room.0)
                    / u64::from(wanted.0);
                pin.limit = Watts(pin.minimum.0 + height as u32);
            }
        }
    }

    /// When a group shrinks or stops sharing, limits that only the old budget allowed go back to the bundle's.
    pub(super) fn drop_pins_beyond_budget(&self, admin: &mut AdminGroup) {
        let surplus = |(name, member): (&String, &Member)| -> i64 {
            let Some(node) = self.node_named(name) else {
                return 0;
            };
            let over_target = |gpu: &GpuEntry| {
                Some(
                    i64::from(member.pinned.get(&gpu.info.index)?.0)
                        - i64::from(self.bundle_range(admin, node, gpu)?.target.0),
                )
            };
            node.gpus.iter().filter_map(over_target).sum()
        };
        let surpluses: Vec<i64> = admin.members.iter().map(surplus).collect();
        if !admin.spec.shared_gpu || surpluses.iter().sum::<i64>() > 0 {
            admin
                .members
                .values_mut()
                .zip(surpluses)
                .filter(|(_, surplus)| *surplus > 0)
                .for_each(|(member, _)| member.pinned.clear());
        }
    }

    fn is_shared(&self, id: GroupId) -> bool {
        self.groups
            .get(&id)
            .and_then(|group| group.admin())
            .is_some_and(|admin| admin.spec.shared_gpu)
    }

    /// The bundle's targets over the group or one node of it, less what the GPUs outside this update have.
    fn budget_left(
        &self,
        admin: &AdminGroup,
        only_node: Option<usize>,
        pins: &[&mut Pin],
    ) -> Watts {
        let updated: BTreeSet<usize> = pins.iter().map(|pin| pin.place).collect();
        let (mut budget, mut taken) = (0, 0);
        for (place, member) in self
            .places_of(&admin.members)
            .into_iter()
            .filter(|(place, _)| only_node.is_none_or(|only| only == *place))
        {
            for gpu in self.nodes[place]
                .gpus
                .iter()
                .filter(|gpu| member.includes(gpu.info.index))
            {
                let target = self
                    .bundle_range(admin, &self.nodes[place], gpu)
                    .map_or(Watts(0), |power_range| power_range.target);
                budget += target.0;
                if !updated.contains(&place) {
                    taken += member.pinned.get(&gpu.info.index).unwrap_or(&target).0;
                }
            }
        }
        Watts(budget).above(Watts(taken))
    }

    /// An update takes nothing from any other GPU: it must fit beside what they have.
    fn check_ancestors(&self, pins: &[Pin]) -> Result<(), Refusal> {
        let planned = |gpu: &GpuEntry| gpu.live.fitted.map_or(gpu.charge, |(cap, _)| cap);
        let before = Loads::new(
            &self.site.topology,
            &self.limits,
            &self.node_loads(|_, gpu| planned(gpu)).watts,
        );
        let mut after = before.clone();
        for pin in pins {
            let node = &self.nodes[pin.place];
            if let Some((place, gpu)) = node
                .live
                .place
                .zip(node.gpus.iter().find(|gpu| gpu.info.index == pin.index))
            {
                after.add(place, pin.limit.as_f64() - planned(gpu).as_f64());
            }
        }
        let made_worse = after
            .excesses()
            .into_iter()
            .filter(|excess| after.headroom(excess.domain) < before.headroom(excess.domain));
        let Some(excess) = made_worse.max_by(|a, b| a.watts.total_cmp(&b.watts)) else {
            return Ok(());
        };
        let domain = self.domain_name(excess.domain);
        let headline = if pins.iter().any(|pin| self.is_shared(pin.group)) {
            format!("shared-GPU update violates topology constraint at device:{domain}")
        } else {
            "response violates topology constraints".to_owned()
        };
        Err(Refusal(format!(
            "{headline}; {} W are missing at {domain}. Ask for less, lower other GPUs under \
             {domain} in the same call, or raise its limit",
            round_up(excess.watts)
        )))
    }

    fn result_of(&self, pin: &Pin) -> GpuPolicyResult {
        let diag_msg = if pin.limit == pin.asked {
            String::new()
        } else {
            format!(
                "{} was fitted to the GPU's range and the group's budget",
                pin.asked
            )
        };
        GpuPolicyResult {
            resource_name: self.nodes[pin.place].name.clone(),
            gpu_id: pin.index,
            ok: true,
            set_limit: pin.limit,
            diag_msg,
        }
    }

    /// Puts what was read back in place of what was planned.
    pub(super) fn read_results(
        &self,
        planned: &[GpuPolicyResult],
        statuses: &BTreeMap<String, OperationStatus>,
    ) -> Vec<GpuPolicyResult> {
        let read = |result: &GpuPolicyResult| {
            let node = self.node_named(&result.resource_name);
            let gpu =
                node.and_then(|node| node.gpus.iter().find(|gpu| gpu.info.index == result.gpu_id));
            let set_limit = gpu.and_then(GpuEntry::configured).unwrap_or_default();
            let status = statuses.get(&result.resource_name);
            match status.filter(|_| set_limit != result.set_limit) {
                Some(status) => GpuPolicyResult {
                    ok: status.ok,
                    set_limit,
                    diag_msg: status.diag_msg.clone(),
                    ..result.clone()
                },
                None => result.clone(),
            }
        };
        planned.iter().map(read).collect()
    }
}
