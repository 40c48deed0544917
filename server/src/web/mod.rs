//! The web page: its files, logging in, and the calls that only it needs.

mod charts;
mod files;
pub mod gres;
mod login;
mod preview;

use api::calls::web::{
    JobPage, JobRow, ListAccounts, ListBranches, ProfileName, SearchJobs, ShowViewer, Viewer,
};
use axum::middleware::map_response;
use axum::routing::post;
use host::system::user_name;
use ledger::views;
use libpower::profile::ProfileId;
use tokio::sync::Semaphore;

use crate::Server;
use crate::auth::Caller;
use crate::blocking::{blocking, blocking_limited};
use crate::error::ApiError;
use crate::routes::accounts;
use crate::routes::call::{CallRoutes, Reply, Routes};
use crate::routes::runs::reports_of;
use crate::store::search::{MOST_WORDS, SEARCHED_RUNS};

const MOST_JOBS: u32 = 200;

static SEARCHES: Semaphore = Semaphore::const_new(1);

pub fn routes() -> Routes {
    files::routes()
        .route("/web/login", post(login::log_in))
        .route("/web/logout", post(login::log_out))
        .layer(map_response(files::add_security_headers))
        .call(login::make_link)
        .call(show_viewer)
        .call(charts::show_power)
        .call(charts::show_job_draw)
        .call(|server, _, ListBranches {}| server.engine.read(views::web::branches))
        .call(search_jobs)
        .call(preview::show_settings)
        .call(preview::preview)
        .call(gres::check)
        .call(list_accounts)
}

async fn show_viewer(_: &Server, caller: Caller, _: ShowViewer) -> Reply<ShowViewer> {
    let profiles = ProfileId::named().map(|(id, _)| ProfileName {
        id,
        name: id.to_string(),
    });
    Ok(Viewer {
        profiles: profiles.collect(),
        user: blocking(move || user_name(caller.uid)).await,
        is_admin: caller.is_admin,
        may_change: caller.may_change,
    })
}

async fn search_jobs(
    server: &'static Server,
    caller: Caller,
    call: SearchJobs,
) -> Reply<SearchJobs> {
    if call.text.split_whitespace().count() > MOST_WORDS {
        let why = format!("a search takes at most {MOST_WORDS} words; leave some out");
        return Err(ApiError::BadRequest(why));
    }
    let limit = call.limit.min(MOST_JOBS);
    let search = SearchJobs {
        limit: limit + 1,
        ..call
    };
    let owner = caller.visible_uid();
    let mut runs =
        blocking_limited(&SEARCHES, move || server.history.search(&search, owner)).await?;
    let has_more = runs.len() > limit as usize;
    runs.truncate(limit as usize);
    let reports = reports_of(server, runs, None).await?;
    let rows = reports.into_iter().map(|mut job| JobRow {
        gpus: std::mem::take(&mut job.gpus).len(),
        job,
    });
    Ok(JobPage {
        jobs: rows.collect(),
        has_more,
        searched_runs: SEARCHED_RUNS,
    })
}

async fn list_accounts(server: &'static Server, _: Caller, _: ListAccounts) -> Reply<ListAccounts> {
    accounts::refresh(server).await;
    let accounts = server.engine.read(|ledger, _| {
        let pools = views::pools(ledger);
        let bound = pools.iter().flat_map(|(_, pool)| &pool.accounts);
        pools.account_tree.keys().chain(bound).cloned().collect()
    });
    accounts.await
}
