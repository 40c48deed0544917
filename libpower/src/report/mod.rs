//! What people are shown of a job: its report, its closing line, and how its runs compare.

mod closing;
mod comparison;
mod gpu_report;
mod run_report;
mod saved;
mod whole;

pub use closing::Closing;
pub use comparison::{Comparison, ComparisonReport, MeasuredRuns};
pub use gpu_report::{GpuReport, PeriodReport, Slowed};
pub use run_report::{RunReport, RunState};
pub use saved::Saved;
pub use whole::{JobReport, runs_named};
