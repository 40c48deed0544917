//! The output of `slurmd -G`.

use slurm::conf::settings::{MAX_DEVICES, paths};
use slurm::device_order::merge::{Device, link_position};
use slurm::paste;

use super::EvidenceError;

const KEYS: &str = "slurmd Name Type Count Index ID File Cores CoreCnt Links Flags UniqueId rc";

/// A fault that slurmd names, and that no file shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Complaint {
    /// It was built without the library that AutoDetect needs.
    BuiltWithoutLibrary,
    /// It was built with it, but cannot load or start it.
    LibraryUnusable,
    MissingFile(String),
    CoresOrLinksDiffer,
    MigWithoutSlices,
    Fatal(String),
}

const PHRASES: [(&str, Complaint); 7] = [
    (
        "weren't able to find that lib",
        Complaint::BuiltWithoutLibrary,
    ),
    (
        "isn't enabled during the build",
        Complaint::BuiltWithoutLibrary,
    ),
    (
        "cannot find gpu plugin for gpu/",
        Complaint::BuiltWithoutLibrary,
    ),
    ("lib wasn't found", Complaint::LibraryUnusable),
    ("Failed to initialize NVML", Complaint::LibraryUnusable),
    ("mismatching Cores or Links", Complaint::CoresOrLinksDiffer),
    ("no MIG devices were found", Complaint::MigWithoutSlices),
];

/// What slurmd makes of a node's GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlurmdListing {
    /// The GPUs that it will report.
    pub(crate) gpus: Vec<Device>,
    /// The GPUs that it detected and will not report.
    pub(crate) ignored: Vec<Device>,
    /// Each distinct `Cores=` of the GPUs.
    pub(crate) cores: Vec<String>,
    pub complaints: Vec<Complaint>,
}

impl SlurmdListing {
    /// An empty text is valid: it is what 22.05 prints when it has dropped every GPU.
    pub fn parse(text: &str) -> Result<SlurmdListing, EvidenceError> {
        let starts_anew = |line: &str| {
            paste::starts_with_key(line, KEYS)
                || ["slurmd-", "[20", "Gres ", "Cores("]
                    .iter()
                    .any(|start| line.starts_with(start))
        };
        let lines = paste::lines(text, starts_anew);
        let text = lines.join("\n");
        let squeezed = paste::squeezed(&text).replace('\u{2019}', "'");
        let mut listing = SlurmdListing::default();
        listing.read_devices(&text);
        for (phrase, complaint) in PHRASES {
            if squeezed.contains(&paste::squeezed(phrase))
                && !listing.complaints.contains(&complaint)
            {
                listing.complaints.push(complaint);
            }
        }
        listing.complaints.extend(missing_file(&squeezed, &text));
        if listing.complaints.is_empty() {
            let fatal = lines.iter().find_map(|line| line.split_once("fatal: "));
            listing
                .complaints
                .extend(fatal.map(|(_, why)| Complaint::Fatal(why.trim().to_owned())));
        }
        let lower = squeezed.to_lowercase();
        let familiar = ["slurmd", "gres", "warning:", "error:", "rc="]
            .iter()
            .any(|word| lower.contains(word));
        if familiar || lower.is_empty() || !listing.complaints.is_empty() {
            Ok(listing)
        } else {
            Err(EvidenceError::NotSlurmd)
        }
    }

    fn read_devices(&mut self, text: &str) {
        let words: Vec<&str> = text.split_whitespace().collect();
        let opens = |word: &str| word.starts_with("Name=") || word.starts_with("GRES[");
        let mut ignoring = false;
        for (at, word) in words.iter().enumerate() {
            ignoring = (ignoring || word.ends_with("ignored:")) && !word.ends_with("error:");
            let separator = match *word {
                "GRES[gpu]" if ignoring => ':',
                "Name=gpu" if at > 0 && words[at - 1].ends_with("Gres") => '=',
                _ => continue,
            };
            let field = |key: &str| {
                let mut record = words[at + 1..]
                    .iter()
                    .take(12)
                    .take_while(|word| !opens(word));
                let value = record.find_map(|word| word.strip_prefix(key)?.strip_prefix(separator));
                value.filter(|value| *value != "(null)")
            };
            let device = |file| Device {
                kind: field("Type").map(str::to_owned),
                file,
                link_position: field("Links").and_then(link_position),
                ..Device::default()
            };
            let count = field("Count")
                .and_then(|count| count.parse().ok())
                .unwrap_or(1usize);
            let devices: Vec<Device> = match field("File") {
                Some(files) if count > 1 => {
                    paths(files).into_iter().map(Some).map(device).collect()
                }
                Some(files) => vec![device(Some(files.to_owned()))],
                None => Vec::new(),
            };
            let list = if separator == ':' {
                &mut self.ignored
            } else {
                &mut self.gpus
            };
            // Debug levels print the same device more than once.
            for device in devices {
                if list.len() < MAX_DEVICES && !list.contains(&device) {
                    list.push(device);
                }
            }
            if let Some(cores) =
                field("Cores").filter(|cores| !self.cores.iter().any(|known| known == cores))
            {
                self.cores.push(cores.to_owned());
            }
        }
    }
}

fn missing_file(squeezed: &str, text: &str) -> Option<Complaint> {
    if let Some((_, rest)) = squeezed.split_once("can'tstatgres.conffile") {
        return Some(Complaint::MissingFile(rest.split(':').next()?.to_owned()));
    }
    let (_, rest) = text.rsplit_once("Waiting for gres.conf file")?;
    let path = rest
        .split_whitespace()
        .next()
        .filter(|_| !rest.contains("now exists"))?;
    Some(Complaint::MissingFile(path.to_owned()))
}
