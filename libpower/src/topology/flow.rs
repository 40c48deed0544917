//! How one watt spreads over the domains above the place where it is drawn.

use std::cmp::Reverse;

use super::{Domain, DomainId};

pub(super) struct Flow<'a> {
    domains: &'a [Domain],
    depths: &'a [u32],
    parents: &'a [DomainId],
    /// Children before their parents.
    above: Vec<DomainId>,
    is_above: Vec<bool>,
    is_live: Vec<bool>,
    watts: Vec<f64>,
}

impl<'a> Flow<'a> {
    pub fn new(domains: &'a [Domain], depths: &'a [u32]) -> Flow<'a> {
        Flow {
            domains,
            depths,
            parents: &[],
            above: Vec::new(),
            is_above: vec![false; domains.len()],
            is_live: vec![false; domains.len()],
            watts: vec![0.0; domains.len()],
        }
    }

    /// Starts over, for a load with these parents.
    pub fn draw_from(&mut self, parents: &'a [DomainId]) {
        self.parents = parents;
        for domain in self.above.drain(..) {
            self.is_above[domain.index()] = false;
        }
        let mut next = parents;
        let mut visited = 0;
        loop {
            for &domain in next {
                if !std::mem::replace(&mut self.is_above[domain.index()], true) {
                    self.above.push(domain);
                }
            }
            let Some(domain) = self.above.get(visited) else {
                break;
            };
            next = &self.domains[domain.index()].parents;
            visited += 1;
        }
        let depths = self.depths;
        (self.above).sort_unstable_by_key(|domain| (Reverse(depths[domain.index()]), *domain));
    }

    pub fn above(&self) -> &[DomainId] {
        &self.above
    }

    /// Whether the load has more than one way up.
    pub fn forks(&self) -> bool {
        let mut above = self.above.iter().map(|id| &self.domains[id.index()]);
        self.parents.len() > 1 || above.any(|domain| domain.parents.len() > 1)
    }

    /// What each domain of [`Flow::above`] carries of one watt, while some domains are lost.
    pub fn weights(&mut self, is_lost: impl Fn(DomainId) -> bool) -> impl Iterator<Item = f64> {
        for &id in self.above.iter().rev() {
            let parents = &self.domains[id.index()].parents;
            let supplied = parents.is_empty() || parents.iter().any(|p| self.is_live[p.index()]);
            self.is_live[id.index()] = supplied && !is_lost(id);
            self.watts[id.index()] = 0.0;
        }
        split(1.0, self.parents, &self.is_live, &mut self.watts);
        for id in &self.above {
            let domain = &self.domains[id.index()];
            let passed_up = self.watts[id.index()] / domain.efficiency;
            split(passed_up, &domain.parents, &self.is_live, &mut self.watts);
        }
        // Zero and infinity are avoided, because their product is not a number.
        self.above
            .iter()
            .map(|id| self.watts[id.index()].clamp(1e-100, 1e100))
    }
}

fn split(load: f64, parents: &[DomainId], is_live: &[bool], watts: &mut [f64]) {
    let live = parents.iter().filter(|parent| is_live[parent.index()]);
    let share = load / live.clone().count() as f64;
    live.for_each(|parent| watts[parent.index()] += share);
}
