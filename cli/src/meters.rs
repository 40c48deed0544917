//! A meter's reading in words.

use libpower::protocol::meter::MeterView;
use libpower::units::Watts;

use crate::display::local_time;

pub fn line(meter: &MeterView) -> String {
    let mut text = format!("{}: ", meter.domain);
    if let Some(fault) = &meter.fault {
        text += &format!("the meter cannot be used: {fault}.");
        if let Some(time) = meter.read_ms {
            text += &format!(" It last worked at {}.", local_time(time));
        }
    } else if let (Some(reading), Some(model)) = (meter.reading_w, meter.model_w) {
        text += &format!("the meter reads {reading}, and the model gives {model}.");
        if meter.is_over_limit {
            text += " It has just been OVER THE LIMIT.";
        }
        if let Some(base_load) = meter.implied_base_load_w {
            text += &format!(" That implies a base load of {base_load} a node.");
        }
    } else {
        text += "there is no reading.";
    }
    if meter.unknown_load_w > Watts(0) {
        text += &format!(
            " The GPUs make room for {} of unknown load.",
            meter.unknown_load_w
        );
    }
    text
}
