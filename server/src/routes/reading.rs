//! How the calls that anyone may make read the ledger: within the caller's privacy, and a large site in parts.

use std::collections::HashSet;
use std::sync::Arc;

use ledger::{Ledger, Refusal, views};
use libpower::privacy::Privacy;
use libpower::units::Timestamp;

use crate::Server;
use crate::auth::{Caller, turns};
use crate::blocking::blocking;
use crate::error::ApiError;

/// Between two parts, the ledger serves jobs and reports.
const NODES_PER_PART: usize = 256;

/// Reads the ledger, and tells the reader which jobs the caller may know of.
pub async fn read<R: Send + 'static>(
    server: &Server,
    caller: Caller,
    read: impl FnOnce(&Ledger, Privacy, Timestamp) -> Result<R, Refusal> + Send + 'static,
) -> Result<R, ApiError> {
    let confined = server.auth.confined_uid(caller);
    let answer = turns::read(&server.engine, move |ledger, now| {
        let privacy = confined.map_or(Privacy::SeesAll, |uid| views::privacy_of(ledger, uid));
        read(ledger, privacy, now)
    });
    Ok(answer.await??)
}

/// The known ones among the named nodes, or all, and the caller's privacy.
pub async fn select_nodes(
    server: &Server,
    caller: Caller,
    mut names: Option<Vec<String>>,
) -> Result<(Vec<String>, Privacy), ApiError> {
    if let Some(mut list) = names {
        let unique = blocking(move || {
            let mut seen = HashSet::new();
            list.retain(|name| seen.insert(name.clone()));
            list
        });
        names = Some(unique.await);
    }
    let selected = read(server, caller, move |ledger, privacy, _| {
        Ok((views::selected_nodes(ledger, names.as_deref())?, privacy))
    });
    selected.await
}

/// Lets `add` add to the answer for a few of the nodes at a time.
pub async fn in_parts<A: Send + 'static>(
    server: &Server,
    nodes: &[String],
    mut answer: A,
    add: impl Fn(&Ledger, &[String], &mut A, Timestamp) -> Result<(), Refusal> + Send + Sync + 'static,
) -> Result<A, ApiError> {
    let add = Arc::new(add);
    for part in nodes.chunks(NODES_PER_PART) {
        let (add, part) = (add.clone(), part.to_vec());
        let added = turns::read(&server.engine, move |ledger, now| {
            add(ledger, &part, &mut answer, now).map(|()| answer)
        });
        answer = added.await??;
    }
    Ok(answer)
}
