//! Notices a config that someone has broken, before a restart does.

use std::time::Duration;

use host::log::LastError;
use ledger::Observation;

use crate::Server;
use crate::blocking::blocking;

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(server: &'static Server) {
    let mut last_error = LastError::default();
    let mut in_ledger = None;
    loop {
        tokio::time::sleep(INTERVAL).await;

        let error = blocking(move || server.config.read_again().err()).await;
        let error = error.map(|error| error.to_string());
        if let Some(error) = &error {
            last_error.warn(format_args!("{error}; the last good config stays in force"));
        } else if last_error.clear() {
            tracing::info!("the config can be read again");
        }
        if error == in_ledger {
            continue;
        }
        let observation = Observation::ConfigError(error.clone());
        if server.engine.observe(observation).await.is_ok() {
            in_ledger = error;
        }
    }
}
