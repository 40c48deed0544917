//! The text of slurm.conf and gres.conf, and what it means. Nothing here reads a file.

pub mod document;
pub mod new_lines;
pub mod settings;
pub mod syntax;
