//! What one GPU should be set to.

use super::Record;
use crate::hold::{Cause, holders};
use crate::inventory::{Gpu, Reading, Settings};
use crate::policy::{Aim, Policy};
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::sync::Mode;
use crate::units::{Milliwatts, Watts};

/// How the node stands with the server. A governed GPU rises only on a fresh answer:
/// since an older one, the server may have given its watts away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contact {
    Fresh,
    /// The server is about to be asked.
    Pending,
    Lost,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Goal {
    /// The settings to reach. They equal the reading's when there is nothing to write.
    pub settings: Settings,
    /// Whether these are the settings as found, so that reaching them lets go of the GPU.
    pub restores: bool,
    pub cause: Cause,
    /// The options that count on this GPU.
    pub(super) request: Request,
    /// Absent where gpupower has no limit in mind for the job.
    pub(super) aim: Option<Aim>,
    /// Whether the job chose its watts, by a cap or a bundle.
    pub(super) chose_watts: bool,
}

impl Record {
    pub fn goal(&self, gpu: &Gpu, reading: &Reading, policy: &Policy, contact: Contact) -> Goal {
        let found = self
            .found
            .get(&gpu.uuid)
            .copied()
            .unwrap_or(reading.settings);
        let (holders, request) = holders(self.open_holds(), &gpu.uuid);
        let grant = self.desired.grant(&gpu.uuid);
        let governed = grant.is_some() || self.desired.budgeted;
        let wants_limit = !holders.is_empty() && (governed || request.has_settings());
        let aim = gpu
            .range
            .filter(|_| wants_limit)
            .map(|range| policy.aim(&request, &gpu.model, range));
        let target = aim.map(|aim| aim.target);

        let held_back = if contact == Contact::Lost {
            Cause::Offline
        } else {
            Cause::Waiting
        };
        let (limit, cause) = match grant {
            Some(grant) if grant.holds.iter().eq(holders.iter().map(|hold| &hold.id)) => {
                let granted = gpu.range.map(|range| range.clamp(grant.limit));
                if contact == Contact::Fresh
                    || reading.settings.limit >= granted.map(Milliwatts::from)
                {
                    (granted.map(Milliwatts::from), grant.cause.clone())
                } else {
                    (reading.settings.limit, held_back)
                }
            }
            _ if governed => {
                let ceiling = if holders.is_empty() {
                    grant.map(|grant| grant.idle_limit)
                } else {
                    target
                };
                let ceiling = [ceiling, grant.map(|grant| grant.limit)]
                    .into_iter()
                    .flatten()
                    .min();
                let limit = lowered(
                    reading.settings.limit,
                    gpu.range
                        .zip(ceiling)
                        .map(|(range, watts)| range.clamp(watts)),
                );
                let at_target = limit == target.map(Milliwatts::from);
                (limit, if at_target { Cause::Target } else { held_back })
            }
            // Outside a budget, no job lifts a GPU above the limit that the site had set.
            _ if target.is_some() && target.map(Milliwatts::from) <= found.limit => {
                (lowered(found.limit, target), Cause::Target)
            }
            _ => (found.limit, Cause::Untouched),
        };

        let admin_profiles = grant.map(|grant| grant.profiles).unwrap_or_default();
        let asked = if request.profiles.is_empty() {
            admin_profiles
        } else {
            request.profiles
        };
        let usable: ProfileSet = asked.shared_with(gpu.offered_profiles());
        let profiles = found
            .profiles
            .map(|found| if usable.is_empty() { found } else { usable });

        // Without persistence mode the driver forgets settings as soon as its last client exits.
        let as_found = !governed && (limit, profiles) == (found.limit, found.profiles);
        let untouched = !self.found.contains_key(&gpu.uuid)
            && (limit, profiles) == (found.limit, found.profiles);
        let persistence = found
            .persistence
            .map(|found| found || !(as_found || untouched));

        let (settings, restores, cause) = match self.desired.mode {
            Mode::Enforce => (
                Settings {
                    limit,
                    profiles,
                    persistence,
                },
                as_found,
                cause,
            ),
            Mode::Observe => {
                let would_be = limit.filter(|_| wants_limit).map(Milliwatts::round_up);
                let cause = grant
                    .map(|grant| &grant.cause)
                    .filter(|cause| matches!(cause, Cause::Observed { .. }));
                (
                    reading.settings,
                    false,
                    cause.cloned().unwrap_or(Cause::Observed { would_be }),
                )
            }
            Mode::Pause => (reading.settings, false, Cause::Paused),
            Mode::Restore => (found, true, Cause::Paused),
        };
        let chose_watts = request.cap.is_some() || policy.chosen_bundle(&request).is_some();
        Goal {
            settings,
            restores,
            cause,
            request,
            aim,
            chose_watts,
        }
    }
}

fn lowered(limit: Option<Milliwatts>, ceiling: Option<Watts>) -> Option<Milliwatts> {
    limit.map(|limit| ceiling.map_or(limit, |ceiling| limit.min(ceiling.into())))
}
