//! What counts on one GPU, out of its job's options, a step's, later changes and the pool's rules.

use crate::allocation::NodeAllocation;
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::rules::{JobPolicy, Rules};
use crate::units::StepId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EffectiveRequest<'a> {
    pub request: Request,
    pub rules: &'a Rules,
    /// The step whose options these are.
    pub step: Option<StepId>,
}

impl<'a> EffectiveRequest<'a> {
    pub const NONE: EffectiveRequest<'static> = EffectiveRequest::plain(Request::NONE);

    pub const fn plain(request: Request) -> EffectiveRequest<'a> {
        EffectiveRequest {
            request,
            rules: Rules::NONE,
            step: None,
        }
    }

    /// What counts for a job between its steps.
    pub fn of_job(request: Request, job_policy: &'a JobPolicy) -> EffectiveRequest<'a> {
        if job_policy.refusal.is_some() {
            return EffectiveRequest::NONE;
        }
        let mut request = job_policy.replacement.unwrap_or(request);
        if let Some(allowed) = job_policy.rules.allowed_profiles {
            request.profiles = request.profiles.shared_with(allowed);
        }
        if request.profiles.is_empty() {
            request.profiles = job_policy.rules.default_profiles;
        }
        EffectiveRequest {
            request,
            rules: &job_policy.rules,
            step: None,
        }
    }

    /// What counts on one of an allocation's GPUs. The server passes its own `job_policy`, which may be newer than the node's.
    pub fn on_gpu(
        allocation: &NodeAllocation,
        job_policy: &'a JobPolicy,
        uuid: &str,
    ) -> EffectiveRequest<'a> {
        if allocation.settings_withdrawn || allocation.gpu(uuid).is_none_or(|gpu| gpu.shared) {
            return EffectiveRequest::NONE;
        }
        let job = EffectiveRequest::of_job(allocation.request, job_policy);
        let mut steps = allocation.steps.iter().filter(|step| {
            job_policy.refusal.is_none()
                && job_policy.rules.forbids(step.request.profiles).is_none()
        });
        match steps.find(|step| step.counts_on(uuid)) {
            Some(step) => EffectiveRequest {
                request: step.request.over(job.request),
                step: Some(step.id),
                ..job
            },
            None => job,
        }
    }

    /// What of an admin's standing setting bounds the limit. Its profiles are only a default, and its cap holds for all.
    pub fn within(&self, mut preset: Request) -> Request {
        if self.request.has_power_settings() {
            preset.profiles = Request::NONE.profiles;
        }
        preset
    }

    /// Those of a node's standing profiles that the GPU gets.
    pub fn inherited(&self, standing: ProfileSet) -> ProfileSet {
        if !self.request.profiles.is_empty() {
            ProfileSet::default()
        } else if self.request.bundle.is_some() {
            standing.without_bundle_profiles()
        } else {
            standing
        }
    }

    /// Whether a GPU outside any budget has to change for it.
    pub fn has_settings(&self) -> bool {
        self.request.has_power_settings()
            || self.rules.default_bundle.is_some()
            || self.rules.max_cap.is_some()
    }
}
