//! The plugin's marks of the steps that start and end. It only leaves a file, so that no step waits for NVML.

use std::path::PathBuf;

use libpower::allocation::StepMark;

use super::document::{self, Durability, Readers};
use super::{FileError, NodeFiles, at};

impl NodeFiles {
    fn marks_folder(&self) -> PathBuf {
        self.folder.join("steps")
    }

    fn mark_path(&self, mark: &StepMark) -> PathBuf {
        let edge = if mark.devices.is_some() {
            "start"
        } else {
            "end"
        };
        let name = format!("{}-{}-{edge}.json", mark.job, mark.step);
        self.marks_folder().join(name)
    }

    /// The folder into which each new mark is renamed.
    pub fn make_marks_folder(&self) -> Result<PathBuf, FileError> {
        let folder = self.marks_folder();
        std::fs::create_dir_all(&folder).map_err(at(&folder))?;
        Ok(folder)
    }

    pub fn leave_mark(&self, mark: &StepMark) -> Result<(), FileError> {
        document::write(
            &self.mark_path(mark),
            mark,
            Durability::Cache,
            Readers::Owner,
        )
    }

    /// Oldest first. A damaged one is deleted, and its step then has no figures.
    pub fn marks(&self) -> Result<Vec<StepMark>, FileError> {
        let mut marks = Vec::new();
        for path in document::list(&self.marks_folder())? {
            if !document::is_document(&path) {
                continue;
            }
            match document::read::<StepMark>(&path) {
                Err(FileError::Damaged { .. }) => document::remove(&path)?,
                mark => marks.extend(mark?),
            }
        }
        marks.sort_by_key(|mark| mark.at.uptime_ns);
        Ok(marks)
    }

    pub fn remove_mark(&self, mark: &StepMark) -> Result<(), FileError> {
        document::remove(&self.mark_path(mark))
    }
}
