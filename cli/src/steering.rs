//! `gpupower steering`.

use api::calls::{SetSteering, ShowStatus};
use clap::{Args, ValueEnum};
use libpower::protocol::status::{SteeringState, SteeringView};
use libpower::text::count;

use crate::operation::perform;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(Args)]
pub struct SteeringArgs {
    /// Without one, show what steering is doing
    #[arg(ignore_case = true)]
    switch: Option<Switch>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    /// Move unused watts to the GPUs that are held at their limits
    On,
    /// Give every GPU its fitted share, whatever it draws
    Off,
}

pub fn run(source: &Source, args: SteeringArgs) -> Result<Outcome, Failure> {
    let Some(switch) = args.switch else {
        let view = source.call(&ShowStatus {})?.steering;
        return Ok(Outcome::new(&view, summary(&view)));
    };
    let on = switch == Switch::On;
    perform(source, &SetSteering { on })
}

pub fn summary(view: &SteeringView) -> String {
    match view.state {
        SteeringState::Off => "Steering is off; `gpupower steering on` turns it on.".to_owned(),
        SteeringState::OffInConfig => "Steering is off in the config.".to_owned(),
        SteeringState::On if view.gpus == 0 => "Steering is on, but no GPU under a budget has a \
                                                steered bundle, such as MaxLPS."
            .to_owned(),
        SteeringState::On => format!(
            "Steering is on for {}, and has taken {} from {} of them.",
            count(view.gpus, "GPU"),
            view.lent_w,
            view.lowered_gpus
        ),
    }
}
