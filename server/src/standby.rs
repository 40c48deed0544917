//! A server on a shared database that does not lead, and how it waits for its turn.

use std::time::Duration;

use api::leader::STANDBY_HEADER;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::get;
use host::log::LastError;
use slurm::licence::{put_table, table_path};
use tracing::info;

use crate::error::json_response;
use crate::routes::metrics;
use crate::step_down::has_stepped_down;
use crate::store::{Candidate, Location, Store, StoreError};

const POLL: Duration = Duration::from_millis(250);

/// It closes each connection, so that the next one reaches the real routes once it leads.
pub fn router() -> Router {
    let refusal = async || {
        let body = br#"{"error":"this gpupowerd stands by; call the one that leads"}"#;
        let response = json_response(StatusCode::SERVICE_UNAVAILABLE, body.to_vec());
        ([(STANDBY_HEADER, "1")], response)
    };
    let closing = async |response: Response| ([(header::CONNECTION, "close")], response);
    Router::new()
        .route("/metrics", get(metrics::of_standby))
        .fallback(refusal)
        .layer(map_response(closing))
}

/// Blocks until this server leads. A database that is away is waited for.
pub fn wait_to_lead(location: &Location) -> Result<Store, StoreError> {
    let Some(mut candidate) = Candidate::of(location) else {
        return Store::open(&location.state_dir);
    };
    // At a first start, a refusal is a mistake in the config. Later it may be the database's own trouble.
    let mut has_connected = has_stepped_down();
    let (mut last_error, mut has_told) = (LastError::default(), false);
    loop {
        match candidate.try_to_lead() {
            Ok(Some(store)) => {
                info!("this server now leads");
                return Ok(store);
            }
            Ok(None) => {
                if last_error.clear() | !std::mem::replace(&mut has_told, true) {
                    info!("another gpupowerd leads, so this one stands by");
                }
                has_connected = true;
                if let Ok(text) = candidate.queue_table() {
                    put_table(&table_path(&location.state_dir), text.as_deref()).ok();
                }
            }
            Err(error) if error.allows_standby() && (has_connected || !error.is_refusal()) => {
                last_error.warn(format_args!("{error}; this server waits for it"));
            }
            Err(error) => return Err(error),
        }
        std::thread::sleep(POLL);
    }
}
