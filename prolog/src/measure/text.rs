//! A measurement, in words.

use std::fmt::Display;

use super::Measurement;
use super::reads::Load;
use super::writes::{LimitTrial, ProfileTrial, WriteTrial};

const UNKNOWN: &str = "not known";

fn shown(value: Option<impl Display>, unit: &str) -> String {
    value.map_or(UNKNOWN.to_owned(), |value| format!("{value:.0}{unit}"))
}

fn line(label: &str, text: impl Display) -> String {
    format!("  {label:<26}{text}\n")
}

fn load_lines(load: &Load) -> String {
    let (limit, enforced) = (
        shown(load.limit_w, " W"),
        shown(load.enforced_limit_w, " W"),
    );
    let mut text = line("limit", format!("{limit}, and {enforced} is enforced"));
    let persistence = load.persistence.map(|on| if on { "on" } else { "off" });
    text += &line("persistence mode", persistence.unwrap_or(UNKNOWN));
    text += &line("draw", shown(load.mean_draw_w, " W"));
    if load.module_draw_w.is_some() || load.module_limit_w.is_some() {
        let (draw, limit) = (
            shown(load.module_draw_w, " W"),
            shown(load.module_limit_w, " W"),
        );
        text += &line(
            "its module's draw",
            format!("{draw}, under a limit of {limit}"),
        );
    }
    let counter = match load.counter_scope {
        Some(scope) => format!(
            "runs at {}, which is the {}'s draw, and moves every {}",
            shown(load.counter_w, " W"),
            scope.replace("gpu", "GPU"),
            shown(load.counter_step_ms, " ms")
        ),
        None => UNKNOWN.to_owned(),
    };
    text += &line("energy counter", counter);
    let throttled = load.throttled_share.map(|share| share * 100.0);
    text += &line("throttle counter", shown(throttled, "% of the time"));
    text += &line("utilization", shown(load.utilization_pct, "%"));
    let [clock, top] =
        [load.clock_mhz, load.top_clock_mhz].map(|it| shown(it.map(|it| it.0), " MHz"));
    text += &line("SM clock", format!("{clock} of {top}"));
    text + &line("GPM", if load.has_gpm { "yes" } else { "no" })
}

fn outcome(write: &WriteTrial) -> String {
    let enforced = match (&write.error, write.enforced_after_ms) {
        (Some(error), _) => return format!("failed: {error}"),
        (None, Some(0.0)) => "enforced at once".to_owned(),
        (None, Some(later)) => format!("enforced {later:.0} ms later"),
        (None, None) => "not shown as enforced".to_owned(),
    };
    format!(
        "written and read back in {:.1} ms, {enforced}",
        write.write_ms
    )
}

fn limit_lines(trial: &LimitTrial) -> String {
    let settled = shown(trial.settled_draw_w, " W");
    let draw = match trial.draw_followed_ms {
        Some(after) => format!("followed in {after:.0} ms, and settled at {settled}"),
        None if trial.binds => "did not follow the limit".to_owned(),
        None => "was beneath that limit already; run this again under a load".to_owned(),
    };
    line(
        &format!("a limit of {:.0} W", trial.limit_w),
        outcome(&trial.write),
    ) + &line("the draw", draw)
}

fn profile_line(trial: &ProfileTrial) -> String {
    let limits = [
        trial.limit_w,
        trial.enforced_limit_w,
        trial.limit_afterwards_w,
    ];
    let [limit, enforced, afterwards] = limits.map(|it| shown(it, " W"));
    let outcome = outcome(&trial.write);
    line(
        &trial.profile,
        format!("{outcome}; limit {limit}, enforced {enforced}, afterwards {afterwards}"),
    )
}

pub fn describe(measurement: &Measurement) -> String {
    let Measurement {
        node,
        driver,
        gpu,
        start_ms,
        ..
    } = measurement;
    let mut text = format!(
        "{node}: GPU {}, {}, driver {driver}\n",
        gpu.index, gpu.model
    );
    text += "\nHow long NVML takes\n";
    text += &line("start, and list the GPUs", format!("{start_ms:.0} ms"));
    for read in &measurement.reads {
        let time = match read.median_ms.zip(read.longest_ms) {
            Some((median, longest)) => format!("{median:.2} ms, and at most {longest:.2} ms"),
            None => "not supported".to_owned(),
        };
        text += &line(read.call, time);
    }
    text += "\nThe GPU as it is\n";
    text += &load_lines(&measurement.load);
    let Some(writes) = &measurement.writes else {
        return text
            + "\nNothing was written. With --write, this also tries a limit and each profile.";
    };
    text += "\nWrites\n";
    text += &limit_lines(&writes.limit);
    text.extend(writes.profiles.iter().map(profile_line));
    text + "\nThe GPU is back as it was found."
}
