//! What counts on one GPU, out of its job's options, a step's, later changes and the pool's rules.

use crate::hold::Hold;
use crate::request::Request;
use crate::rules::{Rules, Ruling};
use crate::units::StepId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wish<'a> {
    pub request: Request,
    pub rules: &'a Rules,
    /// The step whose options these are.
    pub step: Option<StepId>,
}

impl<'a> Wish<'a> {
    pub const NONE: Wish<'static> = Wish::plain(Request::NONE);

    pub const fn plain(request: Request) -> Wish<'a> {
        Wish {
            request,
            rules: Rules::NONE,
            step: None,
        }
    }

    /// A job's wish between its steps.
    pub fn of_job(request: Request, ruling: &'a Ruling) -> Wish<'a> {
        if ruling.refusal.is_some() {
            return Wish::NONE;
        }
        let mut request = ruling.replacement.unwrap_or(request);
        request.profiles = ruling
            .rules
            .allowed_profiles
            .map_or(request.profiles, |allowed| {
                request.profiles.shared_with(allowed)
            });
        if request.profiles.is_empty() {
            request.profiles = ruling.rules.default_profiles;
        }
        Wish {
            request,
            rules: &ruling.rules,
            step: None,
        }
    }

    /// A hold's wish on one of its GPUs. The server passes its own `ruling`, which may be newer than the node's.
    pub fn on_gpu(hold: &Hold, ruling: &'a Ruling, uuid: &str) -> Wish<'a> {
        if hold.settings_withdrawn || hold.gpu(uuid).is_none_or(|gpu| gpu.shared) {
            return Wish::NONE;
        }
        let job = Wish::of_job(hold.request, ruling);
        let mut steps = hold.steps.iter().filter(|step| {
            ruling.refusal.is_none() && ruling.rules.forbids(step.request.profiles).is_none()
        });
        match steps.find(|step| step.gpus.iter().any(|gpu| gpu == uuid)) {
            Some(step) => Wish {
                request: step.request.over(job.request),
                step: Some(step.id),
                ..job
            },
            None => job,
        }
    }

    /// Whether a GPU outside any budget has to change for it.
    pub fn has_settings(&self) -> bool {
        self.request.has_settings()
            || self.rules.default_bundle.is_some()
            || self.rules.max_cap.is_some()
    }
}
