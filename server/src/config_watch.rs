//! Notices a config that someone has broken, before a restart does.

use std::sync::Arc;
use std::time::Duration;

use crate::engine::State;
use crate::http::blocking;
use crate::{Server, log};

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(server: Arc<Server>) {
    let mut last_error = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let reader = Arc::clone(&server);
        let error = blocking(move || reader.config.read_again().err()).await;
        let error = error.map(|error| error.to_string());
        if error == last_error {
            continue;
        }
        match &error {
            Some(error) => log(format_args!("{error}; the last good config stays in force")),
            None => log("the config can be read again"),
        }
        let shown = error.clone();
        let note = move |state: &mut State, _| {
            state.ledger.note_config_error(shown);
            Ok(())
        };
        if server.engine.change(note).await.is_ok() {
            last_error = error;
        }
    }
}
