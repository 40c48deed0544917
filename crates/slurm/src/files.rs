//! Reads slurm.conf, gres.conf and the files that they include.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use host::input::{self, Limit};

use crate::conf::document::{Document, Files, IncludeProblem, glob};
use crate::conf::syntax::SourceFile;

#[derive(Debug, thiserror::Error)]
pub enum SlurmFileError {
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}:{line}: {problem}; run `gpupower gres check`", path.display())]
    Include {
        path: PathBuf,
        line: usize,
        problem: IncludeProblem,
    },
}

pub fn read_source(path: &Path) -> Result<SourceFile, SlurmFileError> {
    let path = path.to_owned();
    match read_text(&path) {
        Ok(text) => Ok(SourceFile { path, text }),
        Err(source) => Err(SlurmFileError::Unreadable { path, source }),
    }
}

/// Slurm does not decode its files. It takes any bytes in a comment, and chokes on a byte-order
/// mark. The checker must see what Slurm sees, so this is not `input::decode`.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let bytes = input::read(path, Limit::SLURM_FILE)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The files that a path with or without a `*` in its name stands for, from `folder`.
pub fn matching_files(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    if !pattern.contains('*') {
        return vec![folder.join(pattern)];
    }
    let names = glob(&LocalFiles { folder }, folder, pattern);
    names.iter().map(|name| folder.join(name)).collect()
}

/// Included files on this machine.
struct LocalFiles<'a> {
    folder: &'a Path,
}

impl LocalFiles<'_> {
    /// A copy of the configuration (a repository, or configless Slurm's cache) keeps the absolute
    /// paths of the original, so a path that does not exist is also sought beside slurm.conf.
    fn locate(&self, path: &Path) -> PathBuf {
        let is_inside = self.folder.is_absolute() && path.starts_with(self.folder);
        if path.exists() || path.is_relative() || is_inside {
            return path.to_owned();
        }
        let parts: Vec<_> = path.components().collect();
        (1..parts.len())
            .map(|skipped| self.folder.join(PathBuf::from_iter(&parts[skipped..])))
            .find(|copy| copy.exists())
            .unwrap_or_else(|| path.to_owned())
    }
}

impl Files for LocalFiles<'_> {
    fn read(&self, path: &Path) -> Result<SourceFile, String> {
        let path = self.locate(path);
        if fs::metadata(&path).is_ok_and(|file| file.file_type().is_fifo()) {
            return Err("it is a pipe".to_owned());
        }
        let text = read_text(&path).map_err(|error| error.to_string())?;
        Ok(SourceFile { path, text })
    }

    fn identity(&self, path: &Path) -> PathBuf {
        path.canonicalize().unwrap_or_else(|_| path.to_owned())
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        let folder = self.locate(&folder.join("."));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect()
    }
}

/// slurm.conf and gres.conf, with their includes.
#[derive(Debug, Default)]
pub struct SlurmFiles {
    pub slurm_conf: Document,
    /// Empty if there is no gres.conf.
    pub gres_conf: Document,
    /// Where gres.conf is, or would be.
    pub gres_conf_path: PathBuf,
}

impl SlurmFiles {
    /// Without `gres_conf`, the one beside slurm.conf is read if there is one.
    pub fn load(slurm_conf: &Path, gres_conf: Option<&Path>) -> Result<SlurmFiles, SlurmFileError> {
        let folder = slurm_conf.parent().unwrap_or(Path::new(""));
        let local = LocalFiles { folder };
        let slurm_conf = Document::load(read_source(slurm_conf)?, folder, None, &local);
        let gres_conf_path = gres_conf.map_or_else(|| folder.join("gres.conf"), Path::to_owned);
        let gres_conf = match read_source(&gres_conf_path) {
            Err(SlurmFileError::Unreadable { source, .. })
                if gres_conf.is_none() && source.kind() == io::ErrorKind::NotFound =>
            {
                Document::default()
            }
            file => Document::load(file?, folder, slurm_conf.cluster_name.clone(), &local),
        };
        Ok(SlurmFiles {
            slurm_conf,
            gres_conf,
            gres_conf_path,
        })
    }
}
