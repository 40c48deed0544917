//! The calls behind the charts. `tasks::charts` takes the samples.

use std::time::Duration;

use api::calls::web::{PowerHistory, ShowJobDraw, ShowPower};
use host::system::now;
use ledger::Refusal;
use libpower::usage::Interval;
use tokio::sync::Semaphore;

use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking_limited;
use crate::error::ApiError;
use crate::routes::call::Reply;
use crate::store::charts::{ChartStore, KEPT};

const POINTS: u32 = 240;
const SHORTEST_SPAN: Duration = Duration::from_secs(60);

static CHART_QUERIES: Semaphore = Semaphore::const_new(1);

async fn read<T: Default + Send + 'static>(
    server: &Server,
    query: impl FnOnce(&ChartStore) -> rusqlite::Result<T> + Send + 'static,
) -> Result<T, ApiError> {
    let state_dir = server.config.state_dir.clone();
    let answer = blocking_limited(&CHART_QUERIES, move || ChartStore::read(&state_dir, query));
    Ok(answer.await.map_err(|error| Refusal(error.to_string()))?)
}

pub async fn show_power(server: &Server, _: Caller, call: ShowPower) -> Reply<ShowPower> {
    let span = Duration::from_secs(call.span_s).clamp(SHORTEST_SPAN, KEPT);
    let until = now();
    let from = until - span;
    let found = read(server, move |store| {
        let domain = call.domain.as_deref();
        Ok((
            store.power(domain, Interval { from, until }, POINTS)?,
            store.latest_power(domain)?,
        ))
    });
    let (points, latest) = found.await?;
    Ok(PowerHistory {
        from_ms: from,
        until_ms: until,
        points,
        latest,
    })
}

pub async fn show_job_draw(
    server: &Server,
    caller: Caller,
    call: ShowJobDraw,
) -> Reply<ShowJobDraw> {
    let owner = caller.visible_uid();
    read(server, move |store| {
        store.job_draw(call.job_id, call.since_ms, owner)
    })
    .await
}
