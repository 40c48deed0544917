//! How the calls that anyone may make read the ledger: within the caller's privacy.

use ledger::{Ledger, Refusal, views};
use libpower::privacy::Privacy;
use libpower::units::Timestamp;

use crate::Server;
use crate::auth::Caller;
use crate::error::ApiError;

/// Reads the ledger, and tells the reader which jobs the caller may know of.
pub async fn read<R: Send + 'static>(
    server: &Server,
    caller: Caller,
    read: impl FnOnce(&Ledger, Privacy, Timestamp) -> Result<R, Refusal> + Send + 'static,
) -> Result<R, ApiError> {
    let confined = server.auth.confined_uid(caller);
    let answer = server.engine.read(move |ledger, now| {
        let privacy = confined.map_or(Privacy::SeesAll, |uid| views::privacy_of(ledger, uid));
        read(ledger, privacy, now)
    });
    Ok(answer.await??)
}
