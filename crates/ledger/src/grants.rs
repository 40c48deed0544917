//! From the fit's answer to grants: lower at once, and raise only into confirmed headroom.

use libpower::hostlist::fold;
use libpower::protocol::sync::Mode;
use libpower::topology::{Loads, NodeId};
use libpower::units::{Timestamp, Watts};

use crate::Ledger;
use crate::node::{GpuEntry, NodeEntry, Standing};

/// A smaller raise is held back, unless it reaches the GPU's floor or target.
const SMALLEST_RAISE: Watts = Watts(5);

/// A raise that still has to pass the gate.
struct Raise {
    rank: u32,
    node: usize,
    gpu: usize,
    under: Option<NodeId>,
    from: Watts,
    to: Watts,
    standing: Standing,
}

enum Move {
    Set(Option<Watts>, Standing),
    Raise {
        under: Option<NodeId>,
        from: Watts,
        to: Watts,
        standing: Standing,
    },
}

impl Ledger {
    /// The load that every domain is charged.
    pub(super) fn charged_loads(&self) -> Loads {
        Loads::new(
            &self.site.topology,
            &self.limits,
            &self.node_loads(|_, gpu| gpu.charge).watts,
        )
    }

    pub(super) fn issue_grants(&mut self, now: Timestamp) {
        let mut loads = self.charged_loads();
        let any_excess = !loads.excesses().is_empty();
        let mut pool_headroom = self.pool_headroom();
        let mut raises = Vec::new();
        let (lower_by, mut deadlines) = (now + self.timing.lower_deadline, Vec::new());
        for place in 0..self.nodes.len() {
            let over_limit = any_excess
                && self.nodes[place]
                    .live
                    .place
                    .is_some_and(|node| loads.try_add(node, 0.0).is_err());
            self.nodes[place].live.is_beneath_excess = over_limit;
            for slot in 0..self.nodes[place].gpus.len() {
                let node = &self.nodes[place];
                match self.next_move(node, &node.gpus[slot], over_limit) {
                    Move::Set(grant, standing) => self.grant(place, slot, grant, standing, now),
                    Move::Raise {
                        under,
                        from,
                        to,
                        standing,
                    } => {
                        let group = node.gpus[slot]
                            .live
                            .claim
                            .and_then(|claim| self.groups.get(&claim.group));
                        let rank = group.map_or(u32::MAX, |group| group.priority().0);
                        raises.push(Raise {
                            rank,
                            node: place,
                            gpu: slot,
                            under,
                            from,
                            to,
                            standing,
                        });
                    }
                }
            }
            let gpus = self.nodes[place].gpus.iter_mut();
            deadlines.extend(gpus.filter_map(|gpu| gpu.time_lowering(lower_by)).min());
        }

        let lowering = !deadlines.is_empty();
        raises.sort_by_key(|raise| raise.rank);
        for raise in raises {
            let gpu = &self.nodes[raise.node].gpus[raise.gpu];
            let extra = raise.to.above(gpu.charge);
            let pool_left = gpu.pool().and_then(|pool| pool_headroom.get_mut(&pool));
            let fits_pool = pool_left
                .as_deref()
                .is_none_or(|left| *left >= extra.0.into());
            let may_raise = self.raises_wait_until.is_none() && self.forgetting_until.is_none();
            if may_raise
                && fits_pool
                && raise
                    .under
                    .is_none_or(|node| loads.try_add(node, extra.as_f64()).is_ok())
            {
                if let Some(left) = pool_left {
                    *left -= i64::from(extra.0);
                }
                self.grant(raise.node, raise.gpu, Some(raise.to), raise.standing, now);
            } else {
                let standing = if raise.standing == Standing::Steered {
                    // It does not need the watts that it is waiting for.
                    Standing::Steered
                } else if lowering || !may_raise {
                    Standing::Waiting
                } else {
                    Standing::Blocked
                };
                self.grant(raise.node, raise.gpu, Some(raise.from), standing, now);
            }
            deadlines.extend(self.nodes[raise.node].gpus[raise.gpu].time_lowering(lower_by));
        }
        self.next_lower_deadline = deadlines.into_iter().min();
    }

    fn next_move(&self, node: &NodeEntry, gpu: &GpuEntry, over_limit: bool) -> Move {
        let ungoverned = Move::Set(None, Standing::Satisfied);
        if node.absent || gpu.info.range.is_none() {
            return ungoverned;
        }
        let claim = gpu.live.claim;
        let admin_target = claim
            .filter(|claim| claim.by_admin)
            .map(|claim| claim.target);
        let under = match (self.mode_of(node), node.live.place) {
            (Mode::Enforce, under) if under.is_some() || gpu.pool().is_some() => under,
            (Mode::Enforce, _) => return Move::Set(admin_target, Standing::Satisfied),
            (Mode::Observe, _) => {
                let would_be = gpu.live.fitted.map(|(cap, _)| cap).or(admin_target);
                return Move::Set(
                    None,
                    would_be.map_or(Standing::Satisfied, Standing::Observed),
                );
            }
            (Mode::Pause | Mode::Restore, _) => return ungoverned,
        };

        // Beneath an excess, even a grant that was issued earlier may not be taken up.
        let unused = gpu.configured().filter(|_| over_limit);
        let level = unused.map_or(gpu.level(), |configured| configured.min(gpu.level()));
        let target = claim.map_or_else(|| self.idle_limit(node, gpu), |claim| claim.target);
        let Some((cap, standing)) = gpu.live.steered.or(gpu.live.fitted) else {
            let standing = match gpu.live.standing {
                _ if level >= target => Standing::Satisfied,
                kept @ (Standing::Throttled(_) | Standing::Starved(_)) => kept,
                _ => Standing::Blocked,
            };
            return Move::Set(Some(level.min(target)), standing);
        };
        let reaches_floor = claim.is_some_and(|claim| level < claim.floor && claim.floor <= cap);
        if cap <= level {
            Move::Set(Some(cap), standing)
        } else if cap.above(level) < SMALLEST_RAISE && cap < target && !reaches_floor {
            Move::Set(Some(level), standing)
        } else {
            Move::Raise {
                under,
                from: level,
                to: cap,
                standing,
            }
        }
    }

    fn grant(
        &mut self,
        place: usize,
        slot: usize,
        grant: Option<Watts>,
        standing: Standing,
        now: Timestamp,
    ) {
        let gpu = &self.nodes[place].gpus[slot];
        if (gpu.grant, gpu.live.standing) == (grant, standing) {
            return;
        }
        self.reissue(place, now);
        let node = &mut self.nodes[place];
        let gpu = &mut node.gpus[slot];
        gpu.live.standing = standing;
        if gpu.grant != grant {
            (gpu.grant, gpu.granted_in) = (grant, node.generation);
        }
        if let Some(raised) = grant.filter(|grant| *grant > gpu.charge) {
            gpu.charge = raised;
            self.unsaved.needs_fsync = true;
            self.unsaved.nodes.insert(place);
        }
    }

    /// A GPU that has missed its deadline becomes fixed load, and the fit runs again.
    pub(super) fn mark_overdue_gpus(&mut self, now: Timestamp) {
        let mut late = Vec::new();
        for node in &mut self.nodes {
            for gpu in node
                .gpus
                .iter_mut()
                .filter(|gpu| gpu.live.lower_by.is_some_and(|deadline| deadline <= now))
            {
                (gpu.live.overdue, gpu.live.lower_by) = (true, None);
                late.push(node.name.clone());
            }
        }
        self.needs_fit = true;
        if !late.is_empty() {
            self.log_own(
                now,
                format!(
                    "GPUs on {} missed their deadline to lower, and count as fixed load",
                    fold(late)
                ),
            );
        }
    }
}

impl GpuEntry {
    /// Starts the clock if the GPU has yet to come down, and gives its deadline.
    fn time_lowering(&mut self, deadline: Timestamp) -> Option<Timestamp> {
        let is_coming_down =
            self.live.fitted.is_some() && self.grant.is_some_and(|grant| self.charge > grant);
        self.live.lower_by = is_coming_down.then(|| self.live.lower_by.unwrap_or(deadline));
        self.live.lower_by
    }
}
