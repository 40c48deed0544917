//! Keeps a write from being sent elsewhere by another user's symbolic link.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::system::{effective_uid, user_name};

/// The kernel's own bound.
const MOST_LINKS: u32 = 40;

fn is_foreign(metadata: &Metadata) -> bool {
    metadata.uid() != 0 && metadata.uid() != effective_uid()
}

fn refusal(path: &Path, fault: &str, fix: &str) -> io::Error {
    let path = path.display();
    let message = format!("{path} {fault}, so nothing is written there; {fix}");
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}

/// Fails if `path`, which need not exist, leads through a link that belongs to neither root nor the caller.
pub fn refuse_foreign(path: &Path) -> io::Result<()> {
    follow(path, &mut { MOST_LINKS })
}

fn follow(path: &Path, links_left: &mut u32) -> io::Result<()> {
    for part in path.ancestors() {
        // A trailing slash would make the system look through the link.
        let part = part.components().as_path();
        let Some(link) = part.symlink_metadata().ok().filter(Metadata::is_symlink) else {
            continue;
        };
        if is_foreign(&link) {
            let fault = format!("is a symbolic link of {}", user_name(link.uid()));
            return Err(refusal(part, &fault, "remove it, or name another path"));
        }
        *links_left = links_left.checked_sub(1).ok_or(nix::Error::ELOOP)?;
        follow(&part.with_file_name("").join(part.read_link()?), links_left)?;
    }
    Ok(())
}

/// Fails also if `folder` exists, and another user could put a link or a file into it.
pub fn refuse_foreign_folder(folder: &Path) -> io::Result<()> {
    refuse_foreign(folder)?;
    match folder.metadata() {
        Ok(metadata) if is_foreign(&metadata) => {
            let fault = format!("belongs to {}", user_name(metadata.uid()));
            Err(refusal(folder, &fault, "remove it"))
        }
        Ok(metadata) if metadata.mode() & libc::S_IWOTH != 0 => {
            let fix = "check what it holds, and give it mode 0755";
            Err(refusal(folder, "is writable by every user", fix))
        }
        _ => Ok(()),
    }
}
