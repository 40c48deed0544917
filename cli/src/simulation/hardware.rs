//! The GPUs of a simulation: those that `--gpus` lists, or the cluster's own.

use std::path::Path;
use std::str::FromStr;

use api::calls::{ListGpus, ShowTopology};
use libpower::gpu::LimitRange;
use libpower::text::{count, quote};
use libpower::topology::{NodeId, Topology};
use libpower::units::{Watts, parse_power};

use crate::outcome::Failure;
use crate::source::Source;

const MOST_GPUS: usize = 1_000_000;

/// Each model's lowest limit and its default one. Where a model comes in several forms, it is the SXM form.
#[rustfmt::skip]
const MODELS: [(&str, u32, u32); 10] = [
    ("a40", 100, 300), ("a100", 100, 400), ("l40s", 100, 350), ("h100", 200, 700), ("h100-nvl", 200, 310),
    ("h100-pcie", 200, 350), ("h200", 200, 700), ("b200", 200, 1000), ("gb200", 200, 1200), ("gb300", 200, 1400),
];

#[derive(Debug, thiserror::Error)]
pub enum GpuListError {
    #[error(
        "write a number from 1 to {MOST_GPUS}, or models with their numbers, such as h100:256,a100:128"
    )]
    Count,
    #[error("{0} is no model that simulate knows; use one of {known}, or give its highest limit, as in 450W:64", known = MODELS.map(|it| it.0).join(", "))]
    Model(String),
}

/// So many GPUs of each range. The range is absent where only a number was given.
#[derive(Clone, Debug)]
pub struct GpuList(Vec<(usize, Option<LimitRange>)>);

pub fn gpu_limit(text: &str) -> Result<Watts, &'static str> {
    match parse_power(text) {
        Ok(watts @ 10.0..=10_000.0) => Ok(Watts(watts as u32)),
        _ => Err("write watts from 10W to 10kW, such as 700W"),
    }
}

pub fn range_up_to(max: Watts) -> LimitRange {
    LimitRange {
        min: Watts(max.0 / 4),
        max,
    }
}

fn range_of(model: &str) -> Result<LimitRange, GpuListError> {
    let name = model.trim().to_lowercase().replace([' ', '_'], "-");
    match (MODELS.iter().find(|it| it.0 == name), gpu_limit(model)) {
        (Some(&(_, min, max)), _) => Ok(LimitRange {
            min: Watts(min),
            max: Watts(max),
        }),
        (None, Ok(max)) if name.ends_with('w') => Ok(range_up_to(max)),
        _ => Err(GpuListError::Model(quote(model).to_string())),
    }
}

impl FromStr for GpuList {
    type Err = GpuListError;

    fn from_str(text: &str) -> Result<GpuList, GpuListError> {
        let mut list = Vec::new();
        for part in text.split(',') {
            let (model, number) = part.rsplit_once(':').unzip();
            // 1,024 would otherwise be two entries.
            if model.is_none() && part != text {
                return Err(GpuListError::Count);
            }
            let number = number.unwrap_or(part).trim().parse::<u32>();
            let range = model.map(|model| range_of(model.trim_start_matches("gpu:")));
            list.push((
                number.map_err(|_| GpuListError::Count)? as usize,
                range.transpose()?,
            ));
        }
        if !(1..=MOST_GPUS).contains(&list.iter().map(|(number, _)| number).sum()) {
            return Err(GpuListError::Count);
        }
        Ok(GpuList(list))
    }
}

pub struct Hardware {
    pub site: Option<Topology>,
    /// Each GPU's node in the site, and its range. Without a site, all are on node 0.
    pub gpus: Vec<(NodeId, LimitRange)>,
    pub notes: Vec<String>,
}

impl Hardware {
    /// Spreads the GPUs evenly over the site's nodes.
    pub fn spread(site: Option<Topology>, ranges: &[LimitRange]) -> Hardware {
        let nodes = site.as_ref().map_or(1, |site| site.nodes().len());
        let place = |(at, range): (usize, &LimitRange)| {
            (NodeId((at * nodes / ranges.len()) as u32), *range)
        };
        Hardware {
            gpus: ranges.iter().enumerate().map(place).collect(),
            site,
            notes: Vec::new(),
        }
    }

    pub fn listed(site: Option<Topology>, list: &GpuList, unnamed: LimitRange) -> Hardware {
        let ranges = list
            .0
            .iter()
            .flat_map(|(number, range)| vec![range.unwrap_or(unnamed); *number]);
        Hardware::spread(site, &Vec::from_iter(ranges))
    }

    /// The GPUs that the server knows, each up to its site limit. Without a `site`, the server's topology holds.
    pub fn of_server(
        mut site: Option<Topology>,
        config: Option<&Path>,
    ) -> Result<Hardware, Failure> {
        let lacking =
            |why: &str| Failure::BadInput(format!("{why}; say with --gpus which GPUs to simulate"));
        let source = match Source::open(config) {
            Ok(source) if source.has_server() => source,
            _ => {
                return Err(lacking(
                    "no gpupower server is configured here to ask for the cluster's GPUs",
                ));
            }
        };
        if site.is_none() {
            site =
                Some(source.call(&ShowTopology {})?.topology).filter(|it| !it.nodes().is_empty());
        }
        let all = source.call(&ListGpus { nodes: None })?;
        let mut gpus = Vec::new();
        for gpu in &all {
            let node = site
                .as_ref()
                .map_or(Some(NodeId(0)), |site| site.node_id(&gpu.node));
            if let (Some(node), Some(min), Some(max)) =
                (node, gpu.min_w, gpu.site_limit_w.or(gpu.default_w))
            {
                gpus.push((
                    node,
                    LimitRange {
                        min: min.min(max),
                        max,
                    },
                ));
            }
        }
        if gpus.is_empty() {
            return Err(lacking(
                "the server knows no GPU that takes a limit and lies in the topology",
            ));
        }
        let mut notes = Vec::new();
        if gpus.len() < all.len() {
            let left_out = count(all.len() - gpus.len(), "GPU");
            notes.push(format!(
                "left out {left_out} without a range of limits or outside the topology"
            ));
        }
        Ok(Hardware { site, gpus, notes })
    }
}
