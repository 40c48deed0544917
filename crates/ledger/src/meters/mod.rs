//! The domains' meters. One only ever tightens its domain, by the load that the model does not know.

mod estimate;
mod model;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use libpower::protocol::meter::MeterView;
use libpower::units::{Timestamp, Watts};

use crate::Ledger;
use estimate::Estimate;
use model::{Expected, Model};

/// A meter is stale once it has given no answer in this many rounds.
const STALE_AFTER: u32 = 3;
/// A breach is over after this many readings in a row within the limit.
const CALM_AFTER: u32 = 3;
/// A meter is no more exact than this share of its domain's limit.
const NOISE: f64 = 0.005;
/// A breaker would not hold this multiple of its limit.
const ABSURD_ABOVE: f64 = 3.0;

#[derive(Clone, Debug, PartialEq)]
pub enum MeterAnswer {
    Watts(f64),
    /// With the reason.
    Failed(String),
    /// It is still being read.
    Pending,
}

#[derive(Clone, Debug, Default)]
struct Meter {
    view: MeterView,
    estimate: Estimate,
    rounds_pending: u32,
    readings_within_limit: u32,
}

/// By domain.
#[derive(Clone, Debug, Default)]
pub struct Meters(BTreeMap<String, Meter>);

impl Meters {
    pub fn views(&self) -> impl Iterator<Item = &MeterView> {
        self.0.values().map(|meter| &meter.view)
    }
}

/// What one round knows of a meter's domain.
struct Domain {
    /// Absent if there is no such domain.
    expected: Option<Expected>,
    rated: f64,
    limit: f64,
    held: f64,
}

impl Domain {
    fn noise(&self) -> f64 {
        let expected = self.expected.map_or(0.0, |it| it.load);
        NOISE
            * if self.rated.is_finite() {
                self.rated
            } else {
                expected
            }
    }

    /// Why a reading cannot be true.
    fn objection_to(&self, reading: f64) -> Option<String> {
        let Some(expected) = self.expected else {
            return Some(
                "there is no such domain; `gpupower topology show` lists the names".to_owned(),
            );
        };
        let least = expected.without_base_loads.unwrap_or_default();
        let why = if !reading.is_finite() || reading < 0.0 {
            "is no load".to_owned()
        } else if reading > ABSURD_ABOVE * self.rated.max(expected.load) {
            "is more than three times the domain's limit".to_owned()
        } else if reading < expected.nodes.max(least / 10.0) {
            "is far less than the nodes must draw".to_owned()
        } else {
            return None;
        };
        Some(format!(
            "its reading of {reading} W {why}; check its unit and what it adds up"
        ))
    }
}

impl Meter {
    /// Returns the domain's unknown load.
    fn take(&mut self, answer: MeterAnswer, domain: &Domain, now: Timestamp) -> f64 {
        if let Some(expected) = domain.expected {
            self.estimate.note_model(expected.load);
        }
        if answer != MeterAnswer::Pending {
            self.rounds_pending = 0;
        }
        let fault = match answer {
            MeterAnswer::Pending => {
                self.rounds_pending += 1;
                if self.rounds_pending < STALE_AFTER {
                    return domain.held;
                }
                "its reading is stale, because it has not answered for a while".to_owned()
            }
            MeterAnswer::Failed(why) => why,
            MeterAnswer::Watts(reading) => match domain.objection_to(reading) {
                Some(why) => why,
                None if self.estimate.note_reading(reading) => format!(
                    "its reading is stale: it has stayed at {reading} W while the GPUs' draw changed"
                ),
                None => {
                    self.show(reading, domain, now);
                    return self.estimate.next(domain.held, domain.noise());
                }
            },
        };
        self.estimate.note_gap();
        self.view = MeterView {
            fault: Some(fault),
            reading_w: None,
            model_w: None,
            implied_base_load_w: None,
            ..std::mem::take(&mut self.view)
        };
        domain.held
    }

    fn show(&mut self, reading: f64, domain: &Domain, now: Timestamp) {
        if reading > domain.limit {
            (self.view.is_over_limit, self.readings_within_limit) = (true, 0);
        } else {
            self.readings_within_limit = self.readings_within_limit.saturating_add(1);
            self.view.is_over_limit &= self.readings_within_limit < CALM_AFTER;
        }
        self.view.fault = None;
        self.view.read_ms = Some(now);
        self.view.reading_w = Some(Watts(reading.round() as u32));
        if let Some(expected) = domain.expected {
            self.view.model_w = Some(Watts(expected.load.round() as u32));
            self.view.implied_base_load_w = expected.implied_base_load(reading);
        }
    }
}

/// Takes one round of answers. The watts of a meter that has left the config go back slowly too.
pub fn take(ledger: &mut Ledger, mut answers: BTreeMap<String, MeterAnswer>, now: Timestamp) {
    let mut unknown_loads = ledger.cluster.site.settings().unknown_loads.clone();
    let mut old = std::mem::take(&mut ledger.meters.0);
    let mut names = Vec::from_iter(answers.keys().cloned());
    names.extend(
        unknown_loads
            .keys()
            .filter(|it| !answers.contains_key(*it))
            .cloned(),
    );
    if names.is_empty() {
        return;
    }
    let model = Model::new(ledger, now);
    for name in names {
        let site = &ledger.cluster.site;
        let id = site.topology().domain_id(&name);
        let rated = id.and_then(|id| site.topology().domains()[id.index()].limit_w);
        let domain = Domain {
            expected: match id {
                Some(id) => Some(model.of(id)),
                None => model::before_budget(ledger, &name, now),
            },
            rated: rated.unwrap_or(f64::INFINITY),
            limit: id.map_or(f64::INFINITY, |id| site.limits_in_force()[id.index()]),
            held: unknown_loads.remove(&name).unwrap_or_default().as_f64(),
        };
        let mut meter = old.remove(&name).unwrap_or_default();
        let before = meter.view.clone();
        let held = match answers.remove(&name) {
            Some(answer) => meter.take(answer, &domain, now),
            None => {
                meter.view = MeterView::default();
                meter.estimate.step_down(domain.held, domain.noise())
            }
        };
        meter.view.unknown_load_w = Watts(if id.is_some() { held as u32 } else { 0 });
        meter.view.domain.clone_from(&name);
        if meter.view.unknown_load_w > Watts(0) {
            unknown_loads.insert(name.clone(), meter.view.unknown_load_w);
        }
        for news in news(&before, &meter.view, &domain) {
            ledger.log(now, format!("the meter of {name} {news}"));
        }
        ledger.meters.0.insert(name, meter);
    }
    ledger.cluster.site.set_unknown_loads(unknown_loads, now);
}

fn news(before: &MeterView, after: &MeterView, domain: &Domain) -> Vec<String> {
    let mut news = Vec::new();
    match (&before.fault, &after.fault, after.reading_w) {
        (None, Some(fault), _) => news.push(format!("cannot be used: {fault}")),
        (Some(_), None, Some(reading)) => news.push(format!("works again, and reads {reading}")),
        _ => {}
    }
    if let Some(reading) = after.reading_w
        && before.is_over_limit != after.is_over_limit
    {
        let side = if after.is_over_limit {
            "over"
        } else {
            "back within"
        };
        news.push(format!(
            "reads {reading}, {side} the limit of {} W",
            domain.limit
        ));
    }
    let unknown = after.unknown_load_w;
    // Small rises come with every new peak.
    if unknown.as_f64() > 1.25 * domain.held {
        news.push(format!(
            "shows {unknown} of unknown load, which the GPUs make room for"
        ));
    } else if unknown == Watts(0) && domain.held > 0.0 {
        news.push("shows no unknown load any more, and the GPUs have their watts back".to_owned());
    }
    news
}
